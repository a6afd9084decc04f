"""Gives each class one number in every split."""
