"""The Qwen3-VL tower, as the encoder runtime sees it."""

from dataclasses import replace

from hyper_parallel.models.qwen2_vl import adapter
from hyper_parallel.models.qwen3_vl.adapter.tower import DeepstackTowerAdapter

__all__ = ["ENCODER"]

ENCODER = replace(adapter.ENCODER, bind=DeepstackTowerAdapter)
