"""Imports dead letters from other systems and from export files."""
