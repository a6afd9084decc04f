"""Which samples go to which batch, update and rank: arithmetic on sizes, with no I/O."""
