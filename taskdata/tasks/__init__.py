"""Tasks say what to load. The multimodal task is made of others."""
