"""Makes batches ahead of the caller, in threads or processes."""
