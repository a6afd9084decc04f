"""What `taskdata check` does: reads every sample, and says what is wrong."""

#: Of faults, the gravest first. A field may add kinds, and all but the first two may be allowed.
KINDS = ("broken", "wrong_length", "silent", "unknown_tokens", "overlap", "duplicate")
