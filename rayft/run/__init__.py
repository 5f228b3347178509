"""The driver of each command: it prepares a job, supervises it and records it."""
