"""The default port: this distribution's library."""

import inspect
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from types import MappingProxyType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

import hyper_parallel
from conformance.findings import Failure
from conformance.ports.contract import Port, prefix_length
from conformance.ports.declaration import OFFERS
from hyper_parallel.distributed.common.state import state_of
from hyper_parallel.distributed.training.own_loss import OwnLoss
from hyper_parallel.distributed.training.split_loss import targets_of
from hyper_parallel.infer import prefill


class LibraryPort(Port):
    """The checks hold it to the library's further promises too: its rules, its planner, its own decoding.

    A subclass that registers rules gives their sample functions in `rule_samples`, by the function served.
    """

    rule_samples: Mapping[Callable[..., Any], Callable[..., Any]] = MappingProxyType({})
    offers = OFFERS
    own_checks = MappingProxyType(
        {"layout": f"{__package__}.layout:run", "encoder": f"{__package__}.encoder_plan:judge_planner"}
    )

    def __init__(self, recipe: str | None = None) -> None:
        self._recipe = recipe

    def build(self, model: nn.Module, mesh: DeviceMesh, **options: Any) -> nn.Module:
        return hyper_parallel.parallelize(model, mesh, self._recipe, **options)

    def clip_gradients(self, model: nn.Module, max_norm: float) -> Tensor:
        return hyper_parallel.clip_grad_norm_(model.parameters(), max_norm)

    def save(self, model: nn.Module, optimizer: Optimizer, folder: Path) -> None:
        hyper_parallel.save_checkpoint(folder, model, optimizer)

    def load(self, model: nn.Module, optimizer: Optimizer, folder: Path) -> None:
        hyper_parallel.load_checkpoint(folder, model, optimizer)

    def mesh_to_resume_on(self, mesh: str) -> str:
        """Every family has tp, and three ranks cut at other places than two and four."""
        return "tp=2" if "tp=3" in mesh else "tp=3"

    def checkpoint_promises(self) -> Collection[str]:
        """A user's recipe or loader may need the whole weights."""
        is_ours = self._recipe is None and self.build_from_folder.__module__.startswith(f"{__package__}.")
        return ["detects_damage", "survives_a_kill", *(["reads_own_shards"] if is_ours else [])]

    def build_from_folder(self, folder: Path, mesh: DeviceMesh, **options: Any) -> nn.Module:
        if type(self).build is not LibraryPort.build:
            raise NotImplementedError(f"{type(self).__name__} overrides build, but not build_from_folder")
        return hyper_parallel.from_pretrained(folder, mesh, self._recipe, **options)

    def export_to_folder(self, model: nn.Module, folder: Path) -> None:
        hyper_parallel.save_pretrained(model, folder)

    def train_with_own_step(self, model: nn.Module, batches: list[dict[str, Any]], **options: Any) -> Tensor:
        # A decoder's objective is the next token, and such a one leaves the shift to its caller.
        own = state.get(OwnLoss) if (state := state_of(model)) and _is_decoder_only(model) else None
        if own and own.kind == "mean_over_labels":
            batches = [batch | {"labels": targets_of(batch["labels"], None)} for batch in batches]
        return hyper_parallel.train_step(model, batches, **options)

    def generate_with_own_loop(self, model: nn.Module, **arguments: Any) -> Any:
        """`hyper_parallel.generate`, behind the arguments and the result of transformers' own."""
        return _generate(model, arguments)

    def generate_with_a_sharded_cache(self, model: nn.Module, **arguments: Any) -> Any:
        return _generate(model, arguments, context_parallel_cache=True)

    def generate_after_a_prefix(self, model: nn.Module, **arguments: Any) -> Any:
        return _after_a_prefix(model, arguments, sharded_prefix=False, sharded=False)

    def generate_after_a_sharded_prefix(self, model: nn.Module, **arguments: Any) -> Any:
        return _after_a_prefix(model, arguments, sharded_prefix=True, sharded=True)

    def generate_sharded_after_a_whole_prefix(self, model: nn.Module, **arguments: Any) -> Any:
        return _after_a_prefix(model, arguments, sharded_prefix=False, sharded=True)


def _is_decoder_only(model: Any) -> bool:
    return (
        model.can_generate() and "decoder_input_ids" not in inspect.signature(type(model).forward).parameters
    )


def _generate(model: nn.Module, arguments: Mapping[str, Any], **settings: Any) -> Any:
    logits, scores = [], []

    def record_logits(input_ids: Tensor, own: Tensor) -> Tensor:
        logits.append(own.clone())
        return own

    def record_scores(input_ids: Tensor, own: Tensor) -> bool:
        scores.append(own.clone())
        return False

    settings |= {
        name: value for name, value in arguments.items() if hasattr(hyper_parallel.GenerationConfig, name)
    }
    settings["logits_processor"] = [record_logits]
    settings["stopping_criteria"] = [record_scores] * arguments.get("output_scores", False)
    inputs = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    sequences = hyper_parallel.generate(
        model, generation_config=hyper_parallel.GenerationConfig(**settings), **inputs
    )
    return SimpleNamespace(sequences=sequences, logits=logits, scores=scores)


def _after_a_prefix(
    model: nn.Module, arguments: Mapping[str, Any], *, sharded_prefix: bool, sharded: bool
) -> Any:
    length = prefix_length(arguments)
    by_token = ("input_ids", "attention_mask", "mm_token_type_ids", "cross_attention_mask")
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    front = {name: value[:, :length] if name in by_token else value for name, value in tensors.items()}
    rest = {name: value for name, value in arguments.items() if name not in tensors}
    rest |= {name: value[:, length:] for name, value in tensors.items() if name in by_token}
    config = hyper_parallel.GenerationConfig(pad_token_id=None, context_parallel_cache=sharded_prefix)
    prefix = prefill(model, generation_config=config, **front)
    result = _generate(model, rest, prefix_past_key_values=prefix, context_parallel_cache=sharded)
    again = _generate(
        model, rest | {"max_new_tokens": 1}, prefix_past_key_values=prefix, context_parallel_cache=sharded
    )
    if not again.logits[0].nan_to_num().equal(result.logits[0].nan_to_num()):
        raise Failure(
            "value", "the prefix", [dist.get_rank()], "a call has changed its prefix for the next one"
        )
    result.sequences = torch.cat([front["input_ids"], result.sequences], 1)
    return result
