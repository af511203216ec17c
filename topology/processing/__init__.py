"""The task of one source partition: selects the next records, and applies the results of their attempts."""
