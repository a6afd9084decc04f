"""What `data` means: a table of samples for each split, and the formats that give it."""
