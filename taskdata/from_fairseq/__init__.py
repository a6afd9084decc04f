"""Translates fairseq's configs and checkpoints into ours. The rest knows nothing of them."""
