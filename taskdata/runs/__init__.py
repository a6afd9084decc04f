"""What is stored of a run: its folder, checkpoints and exports, and how a model is restored."""
