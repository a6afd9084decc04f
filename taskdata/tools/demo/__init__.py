"""What `multimodal_pretraining` trains on when it is given no data."""
