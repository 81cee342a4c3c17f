"""Runs unmodified Hugging Face models in parallel."""

from hyper_parallel.api import from_pretrained, parallelize
from hyper_parallel.core.mesh import build_mesh

__all__ = ["build_mesh", "from_pretrained", "parallelize"]
