"""Decisions as pure functions: retry or dead letter, job progress, selection. No I/O and no clock."""
