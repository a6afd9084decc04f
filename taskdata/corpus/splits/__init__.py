"""The one rule for splits."""
