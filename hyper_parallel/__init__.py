"""Runs unmodified Hugging Face models in parallel."""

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
