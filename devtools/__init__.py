"""Tools for working on faust-dlq. Not shipped in the wheel."""
