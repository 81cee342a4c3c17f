"""What all axes share: the mesh, the plan, a model's state, wrappers, random streams and input checks."""
