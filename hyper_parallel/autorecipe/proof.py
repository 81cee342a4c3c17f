"""Splits the small copy as the model would be split, and holds it against the unsplit copy."""

import copy
import gc
import random
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from hyper_parallel.autorecipe.simulated_ranks import on_simulated_ranks
from hyper_parallel.autorecipe.small_config import NOISE
from hyper_parallel.autorecipe.small_copy import SmallCopy, Unproved, describe
from hyper_parallel.autorecipe.tracing import generated_logits
from hyper_parallel.distributed.common.options import Options
from hyper_parallel.distributed.common.plan import SplitPlan
from hyper_parallel.distributed.common.topology import Topology
from hyper_parallel.distributed.common.wrapping import changed
from hyper_parallel.distributed.order import STEPS
from hyper_parallel.distributed.training.train_step import train_step
from hyper_parallel.recipes.apply import apply_recipe
from hyper_parallel.recipes.schema import Recipe

# In float32 a right split is off by about 1e-6, and a wrong one by about 1.
TOLERANCE = 1e-3
# A deep copy can magnify rounding beyond the tolerance. Up to this error, float64 decides.
_MAYBE_ROUNDING = 0.1
_GRADIENT, _NOISY = "the gradient of ", "the output under dropout"
Results = dict[str, Tensor]


class UnprovedStep(Unproved):
    """The output is right, but `train_step` raises."""


class _NearMiss(Unproved):
    pass


class Prover:
    """`labelled` is a batch for `train_step`. Without one, the loss is a weighted sum of the output."""

    def __init__(self, small: SmallCopy, labelled: dict[str, Any] | None) -> None:
        self._small, self._labelled = small, labelled
        self._generates, self._trains = small.model.can_generate(), False

    def prove(self, recipe: Recipe, axis: str, size: int, options: Options) -> None:
        """Raises Unproved."""
        try:
            self._prove(recipe, axis, size, options)
        except _NearMiss:
            if self._small.model.dtype == torch.float64:
                raise
            self._widen()
            self._prove(recipe, axis, size, options)

    def _widen(self) -> None:
        double = partial(
            tree_map_only, Tensor, lambda each: each.double() if each.is_floating_point() else each
        )
        model = copy.deepcopy(self._small.model).double()
        self._small = replace(self._small, model=model, inputs=double(self._small.inputs))
        self._labelled = double(self._labelled)
        del self._expected

    def _prove(self, recipe: Recipe, axis: str, size: int, options: Options) -> None:
        try:
            expected = self._expected
            by_rank = on_simulated_ranks(size, partial(self._on_rank, recipe, axis, size, options))
        except Exception as error:  # a wrong split fails in any way
            if isinstance(error, Unproved):
                raise
            raises = "" if isinstance(error, NotImplementedError) else "the split small copy raises "
            raise Unproved(raises + describe(error)) from None
        finally:
            if axis == "pp":  # a stage that lives on would be taken for one of the user's
                gc.collect()
        noisy = [found.pop(_NOISY) for found in by_rank if _NOISY in found]
        for found in by_rank:
            _compare(found, expected)
        if missing := expected.keys() - {name for found in by_rank for name in found}:
            raise Unproved(f"{min(missing)} is missing on the small copy")
        for each in noisy[1:]:
            _compare({_NOISY: each}, {_NOISY: noisy[0]})

    @cached_property
    def _expected(self) -> Results:
        model = copy.deepcopy(self._small.model)
        if self._generates:
            try:
                generated_logits(model, self._small)
            except Exception:  # the model itself can't, so the split one need not
                self._generates = False
        self._trains = self._trains_without_noise()
        return self._results(model, lambda batch: _backward(model(**batch).loss))

    def _trains_without_noise(self) -> bool:
        """Training mode may add work, such as an auxiliary loss. Noise beyond dropout can't be compared."""
        model, before = copy.deepcopy(self._small.model), _random_states()
        try:
            with _training_without_dropout(model):
                model(**self._labelled or self._small.inputs)
        except Exception:
            return False
        return _random_states() == before

    def _on_rank(self, recipe: Recipe, axis: str, size: int, options: Options) -> Results:
        model, mesh = (
            copy.deepcopy(self._small.model),
            init_device_mesh("cpu", (size,), mesh_dim_names=(axis,)),
        )
        apply_recipe(SplitPlan(model, Topology(mesh), options, STEPS, from_first_rank=False), recipe)
        results = self._results(model, partial(_step, model))
        if axis == "tp":  # the ranks' seeds differ, and their replicas must not
            with torch.no_grad():
                results[_NOISY] = self._small.at_real_tokens(model.train()(**self._small.inputs)).nan_to_num()
        return results

    def _results(self, model: Any, step: Any) -> Results:
        small = self._small
        with torch.no_grad():
            results = {"the output": small.at_real_tokens(model(**small.inputs))}
        if self._generates:
            results["the logits in generation"] = generated_logits(model, small)
        with _training_without_dropout(model) if self._trains else nullcontext():
            if self._labelled is None:
                output = small.at_real_tokens(model(**small.inputs))
                output.backward(
                    torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
                )
            else:
                results["the loss"] = step(self._labelled)
        for name, weight in model.named_parameters(remove_duplicate=False):
            if (gradient := weight.grad) is not None:
                results[_GRADIENT + name] = (
                    gradient.full_tensor() if isinstance(gradient, DTensor) else gradient
                )
        return results


@contextmanager
def _training_without_dropout(model: nn.Module) -> Iterator[None]:
    configs = [module.config for module in model.modules() if hasattr(module, "config")]
    with ExitStack() as stack:
        for owner in (*model.modules(), *configs):
            for name, value in list(getattr(owner, "__dict__", {}).items()):
                is_a_rate = NOISE.search(name) or (name == "p" and isinstance(owner, nn.Dropout))
                if is_a_rate and isinstance(value, float):
                    stack.enter_context(changed(owner, name, 0.0))
        stack.callback(model.eval)
        model.train()
        yield


def _random_states() -> tuple[bytes, str, Any]:
    return torch.get_rng_state().numpy().tobytes(), repr(np.random.get_state()), random.getstate()


def _step(model: Any, batch: dict[str, Any]) -> Tensor:
    try:
        return train_step(model, batch)
    except Exception as error:
        raise UnprovedStep(describe(error)) from None


def _backward(loss: Tensor) -> Tensor:
    loss.backward()
    return loss.detach()


def _compare(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    # Some gradients, such as a key bias's, are nothing but rounding. Their scale is that of the others.
    sizes = [each.square().mean().sqrt() for name, each in expected.items() if name.startswith(_GRADIENT)]
    floor = 1e-2 * float(torch.stack(sizes).nanmedian()) if sizes else 0.0
    for name, values in found.items():
        wanted = expected.get(name, torch.zeros_like(values))
        if values.shape != wanted.shape:
            raise Unproved(f"{name} has another shape on the small copy")
        scale = max(float(wanted.norm()), floor * wanted.numel() ** 0.5, 1e-30)
        if not (error := float((values - wanted).norm()) / scale) <= TOLERANCE:
            kind = _NearMiss if error < _MAYBE_ROUNDING else Unproved
            raise kind(f"{name} is off by {error:.2g} on the small copy")
