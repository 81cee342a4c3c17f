"""Generation for plain and parallel transformers models."""

from hyper_parallel.distributed.context_parallel.cache import ContextParallelCache, SequenceShardInfo
from hyper_parallel.infer.config import GenerationConfig
from hyper_parallel.infer.decoding import generate, prefill

__all__ = ["ContextParallelCache", "GenerationConfig", "SequenceShardInfo", "generate", "prefill"]
