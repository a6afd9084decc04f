"""data2vec 2.0, its encoders, and a masked language model."""
