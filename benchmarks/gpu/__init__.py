"""`make gpu`: the CUDA paths tried and timed on generated data, or rehearsed on a CPU."""
