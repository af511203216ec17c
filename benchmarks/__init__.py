"""Benchmarks on real Kafka. `python -m benchmarks --help` lists them.

A contender is a benchmarked library, including faust-dlq. A peer is any contender other than faust-dlq.
"""
