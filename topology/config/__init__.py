"""The settings of an app and its topics, and the loader of `dlq.toml`."""
