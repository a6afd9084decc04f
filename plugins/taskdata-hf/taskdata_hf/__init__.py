"""Hugging Face datasets and the ViTMAE model, for taskdata."""
