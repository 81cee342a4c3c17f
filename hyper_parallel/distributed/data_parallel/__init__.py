"""Weights replicated over `dp`, and sharded over `fsdp` and `cp`."""
