"""Fault injection: real workers on real Kafka, faults from a seeded generator, and named checks of the guarantees."""
