"""What `taskdata check` does: reads every sample, and says what is wrong."""
