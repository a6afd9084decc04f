"""Video as one more modality for taskdata."""
