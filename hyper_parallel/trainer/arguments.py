"""Fits `TrainingArguments` to the mesh, and refuses by name what can't be honoured on it."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from hyper_parallel.distributed.common.state import ParallelState, state_of
from hyper_parallel.distributed.data_parallel.precision import MixedPrecision

_THE_MESH = "the mesh says how the model is split"
_NO_DDP = "replicas are not run by DistributedDataParallel"
_NO_CAST = "load the model in that dtype, or set bf16 or fp16"
_MUST_BE_OFF = {
    **dict.fromkeys(("deepspeed", "fsdp", "parallelism_config"), _THE_MESH),
    **dict.fromkeys(("ddp_bucket_cap_mb", "ddp_broadcast_buffers", "ddp_static_graph"), _NO_DDP),
    **dict.fromkeys(("bf16_full_eval", "fp16_full_eval"), _NO_CAST),
    "ddp_find_unused_parameters": _NO_DDP,
    "auto_find_batch_size": "a rank that ran out of memory would leave the others waiting",
    "debug": "it reads weights and activations of which a rank has only a part",
    "enable_jit_checkpoint": "all ranks must save together, and a signal reaches them at different times",
    "save_on_each_node": "all ranks write one checkpoint, into a folder that they share",
    "use_liger_kernel": "its kernels would replace the modules that hold the collectives",
    "activation_offloading": "TRL can't tell a split weight from an activation",
}
_MUST_BE_ON = {
    "average_tokens_across_devices": "the loss is always weighed over the labels of all replicas",
    "dataloader_in_order": "the replicas must stay in step",
}
_LOADER_DEFAULTS = {"split_batches": False, "dispatch_batches": None, "even_batches": True}
# These are known to take DTensors. Others quantize or project a weight, or step inside the backward pass.
_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "adafactor", "sgd", "adagrad", "rmsprop")


def require_parallel(model: Any) -> ParallelState:
    if not isinstance(model, nn.Module) or (state := state_of(model)) is None:
        shown = repr(model) if isinstance(model, str) else type(model).__name__
        raise ValueError(
            f"model={shown} is not parallel; pass what hyper_parallel.parallelize or from_pretrained returns"
        )
    if state.topology.mesh.size() != dist.get_world_size():
        raise ValueError(f"the model's mesh must span all {dist.get_world_size()} ranks")
    return state


def refuse_what_is_not_honoured(args: Any) -> None:
    for name, reason in _MUST_BE_OFF.items():
        if getattr(args, name, None):
            _refuse(name, getattr(args, name), reason)
    for name, reason in _MUST_BE_ON.items():
        if not getattr(args, name):
            _refuse(name, getattr(args, name), reason)
    for name, default in _LOADER_DEFAULTS.items():
        if (value := getattr(args.accelerator_config, name)) != default:
            _refuse(f"accelerator_config.{name}", value, "the Trainer deals the rows to the replicas itself")
    if args.train_sampling_strategy == "batch_rebalance":
        _refuse("train_sampling_strategy", "batch_rebalance", "it takes every rank for a replica")
    if args.optim not in _OPTIMIZERS:
        _refuse("optim", args.optim.value, f"on split weights, use one of {', '.join(_OPTIMIZERS)}")
    if args.mixed_precision not in ("no", "bf16", "fp16"):
        _refuse("mixed_precision", args.mixed_precision, "set bf16 or fp16")
    for variable in ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_PARALLELISM_CONFIG"):
        if os.environ.get(variable, "").lower() == "true":
            _refuse(variable, "true", f"{_THE_MESH}; start with torchrun")


def fit_to_the_model(args: Any, model: Any) -> None:
    """Without `use_cpu`, accelerate takes each CPU rank for a job of its own, and all would save."""
    state = require_parallel(model)
    topology = state.topology
    if precision := state.get(MixedPrecision):
        wanted = "fp16" if precision.dtype == torch.float16 else "bf16"
        if args.mixed_precision != wanted and (wanted, args.mixed_precision) != ("bf16", "no"):
            raise ValueError(f"the model has mixed_precision={precision.dtype}, so args needs {wanted}=True")
    if args.neftune_noise_alpha is not None and topology.size("cp", "tp") > 1:
        _refuse("neftune_noise_alpha", args.neftune_noise_alpha, "cp and tp may split the embeddings' output")
    if topology.device.type == "cpu" and not args.use_cpu:
        args.use_cpu, args.dataloader_pin_memory = True, False
        vars(args).pop("_setup_devices", None)  # private; a cached property, which `device` computes again
    if args.device.type != topology.device.type:
        raise ValueError(f"args has the device {args.device}, but the model's mesh is on {topology.device}")
    if (args.process_index, args.world_size) != (dist.get_rank(), dist.get_world_size()):
        raise ValueError(
            f"args has world_size={args.world_size}, but there are {dist.get_world_size()} ranks; "
            "start with torchrun, whose variables accelerate reads"
        )


def _refuse(name: str, value: Any, reason: str) -> None:
    raise ValueError(f"{name}={value!r} can't be honoured for a parallel model: {reason}")
