"""Bytes by address, and the indexes that say which addresses a corpus has."""
