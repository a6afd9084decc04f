"""What a saved model needs away from its run: preprocessing, a dictionary, portable weights."""
