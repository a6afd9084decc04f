"""Hugging Face datasets, the ViTMAE model and a Trainer, for taskdata."""
