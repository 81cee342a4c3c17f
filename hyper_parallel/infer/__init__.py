"""Generation for plain and parallel transformers models."""

from hyper_parallel.infer.config import GenerationConfig
from hyper_parallel.infer.decoding import generate

__all__ = ["GenerationConfig", "generate"]
