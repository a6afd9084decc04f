"""One file for each layout of a corpus. `base.py` says what a format is."""
