"""What `taskdata plan` says of a run, without reading a sample."""
