"""Runs unmodified Hugging Face models in parallel."""

import importlib.util
from typing import TYPE_CHECKING, Any

from hyper_parallel.api import from_config, from_pretrained, parallelize
from hyper_parallel.autorecipe.notes import UnsplitWarning
from hyper_parallel.core import Layout
from hyper_parallel.core.mesh import build_mesh
from hyper_parallel.core.shard import strict_layouts
from hyper_parallel.distributed.checkpoint.pretrained_saving import save_pretrained
from hyper_parallel.distributed.checkpoint.resuming import load_checkpoint, save_checkpoint
from hyper_parallel.distributed.common.replacement import module_replacement
from hyper_parallel.distributed.training.clipping import clip_grad_norm_
from hyper_parallel.distributed.training.train_step import train_step
from hyper_parallel.infer import GenerationConfig, generate

if TYPE_CHECKING:
    from hyper_parallel.trainer.sft import SFTTrainer as SFTTrainer
    from hyper_parallel.trainer.trainer import Trainer as Trainer

__all__ = [
    "GenerationConfig",
    "Layout",
    "UnsplitWarning",
    "build_mesh",
    "clip_grad_norm_",
    "from_config",
    "from_pretrained",
    "generate",
    "load_checkpoint",
    "module_replacement",
    "parallelize",
    "save_checkpoint",
    "save_pretrained",
    "strict_layouts",
    "train_step",
]

# Loaded on first use, and not in `__all__`: they are slow to import, and each needs an extra.
_TRAINERS = {"Trainer": ("trainer", "accelerate"), "SFTTrainer": ("sft", "trl")}


def __getattr__(name: str) -> Any:
    if name not in _TRAINERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, extra = _TRAINERS[name]
    if importlib.util.find_spec(extra) is None:
        raise ImportError(f"hyper_parallel.{name} needs {extra}; install hyper-parallel[{extra}]")
    return getattr(importlib.import_module(f"hyper_parallel.trainer.{module}"), name)
