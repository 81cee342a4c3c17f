"""Meshes, layouts and differentiable collectives."""

from hyper_parallel.core.layout import Layout

__all__ = ["Layout"]
