"""Each loader, set up for each kind of work. Peers run in environments of their own."""
