"""The Qwen2.5-VL tower, as the encoder runtime sees it."""

from dataclasses import replace

from hyper_parallel.models.qwen2_5_vl.adapter.tower import WindowedTowerAdapter
from hyper_parallel.models.qwen2_vl import adapter

__all__ = ["ENCODER"]

ENCODER = replace(adapter.ENCODER, bind=WindowedTowerAdapter)
