"""Results for each sample: dumped by every rank, merged in the data's order, and scored."""
