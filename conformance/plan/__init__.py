"""Which cases a run has: conditions, their merging into cells, meshes, and narrowing. Free of torch."""
