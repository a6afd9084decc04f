"""What `taskdata plan` and `taskdata preview` show of a run before it starts."""
