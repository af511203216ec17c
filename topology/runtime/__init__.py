"""The worker process: creates, commits and closes tasks on real Kafka."""
