"""Bytes by address: backends, retries and caches."""
