"""Pure functions on tensors: shard maps, bounds, and what a difference suggests."""
