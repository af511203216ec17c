"""A task's state: waiting, held, dead and in-flight records, and their counts."""
