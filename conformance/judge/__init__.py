"""One case from its start to its verdict, and locating the first divergence."""
