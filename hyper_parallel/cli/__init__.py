"""The `hyper-parallel` command."""
