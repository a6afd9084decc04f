"""All of data2vec that belongs to one modality."""
