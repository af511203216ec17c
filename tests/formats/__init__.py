"""Format 1 as commit 0c42521 stored it, and the tests that the current code reads all of it."""
