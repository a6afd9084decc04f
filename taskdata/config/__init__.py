"""Typed config: dataclasses declare the keys; YAML and KEY=VALUE give the values."""
