"""Tests a handler and its policy with no broker and no waiting, on the worker's own tasks and coordinator."""

from topology.testing.harness import Harness
from topology.testing.in_memory_runtime import Call

__all__ = ["Call", "Harness"]
