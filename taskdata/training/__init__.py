"""The trainer, and what it calls: parallelism, checkpoints, validation and logging."""
