"""A task's part of a job: selects dead letters and re-drives, repairs, closes or erases them."""
