"""Retries, dead letters and re-drive for Kafka, as a Faust app."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from topology.app import Topology
    from topology.errors import (
        Crashed,
        Fatal,
        HandlerTimeout,
        RetryAfter,
        SendRefused,
        Stale,
        Undecodable,
        UserError,
    )
    from topology.kafka.registry import RegistryUnavailable
    from topology.record import Record

__all__ = [
    "Crashed",
    "Fatal",
    "HandlerTimeout",
    "Record",
    "RegistryUnavailable",
    "RetryAfter",
    "SendRefused",
    "Stale",
    "Topology",
    "Undecodable",
    "UserError",
]

# Loaded on first use: importing Faust takes longer than most `dlq` commands run.
_MODULES = {"Record": "record", "RegistryUnavailable": "kafka.registry", "Topology": "app"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'topology' has no attribute {name!r}")
    return getattr(import_module(f"topology.{_MODULES.get(name, 'errors')}"), name)
