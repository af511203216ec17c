"""Formats stored in Kafka and in files: envelopes, headers, commands and status documents. No I/O and no clock."""
