"""Tensor parallelism: the styles that a recipe can give a module."""
