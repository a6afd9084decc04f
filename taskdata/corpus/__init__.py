"""What `data` means: its files, its splits and its classes."""
