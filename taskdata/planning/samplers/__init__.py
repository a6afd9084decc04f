"""Samplers decide which samples share a batch in one pass. They know nothing of ranks."""
