"""What `taskdata check` does: reads every sample, and says what is wrong."""

#: Of faults, the gravest first.
KINDS = ("broken", "wrong_length", "silent", "unknown_tokens", "overlap", "duplicate")
