"""The default port: this distribution's library."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from types import MappingProxyType, SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

import hyper_parallel
from conformance.ports.contract import Port


class LibraryPort(Port):
    """The checks hold it to the library's further promises too: its rules, its planner, its own decoding.

    A subclass that registers rules gives their sample functions in `rule_samples`, by the function served.
    """

    rule_samples: Mapping[Callable[..., Any], Callable[..., Any]] = MappingProxyType({})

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
        return "detects_damage", "survives_a_kill"

    def build_from_folder(self, folder: Path, mesh: DeviceMesh, **options: Any) -> nn.Module:
        if type(self).build is not LibraryPort.build:
            raise NotImplementedError(f"{type(self).__name__} overrides build, but not build_from_folder")
        return hyper_parallel.from_pretrained(folder, mesh, self._recipe, **options)

    def export_to_folder(self, model: nn.Module, folder: Path) -> None:
        hyper_parallel.save_pretrained(model, folder)

    def train_with_own_step(self, model: nn.Module, batches: list[dict[str, Any]], **options: Any) -> Tensor:
        return hyper_parallel.train_step(model, batches, **options)

    def generate_with_own_loop(self, model: nn.Module, **arguments: Any) -> Any:
        """`hyper_parallel.generate`, behind the arguments and the result of transformers' own."""
        logits = []

        def record(input_ids: Tensor, scores: Tensor) -> Tensor:
            logits.append(scores.clone())
            return scores

        settings = {name: arguments.pop(name) for name in ("max_new_tokens", "eos_token_id", "pad_token_id")}
        config = hyper_parallel.GenerationConfig(**settings, logits_processor=[record])
        inputs = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        sequences = hyper_parallel.generate(model, generation_config=config, **inputs)
        return SimpleNamespace(sequences=sequences, logits=logits)
