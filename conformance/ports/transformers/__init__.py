"""transformers' own parallelism as a port."""
