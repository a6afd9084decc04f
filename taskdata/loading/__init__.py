"""Carries a plan out: datasets, the workers that read them, and the iterator."""
