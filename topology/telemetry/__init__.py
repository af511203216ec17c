"""What a worker tells the outside about itself: metrics, probes, JSON logs and spans."""
