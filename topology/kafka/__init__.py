"""Kafka clients, topic administration, fetching and transactions."""
