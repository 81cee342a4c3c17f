"""Stands before each call of a parallel model, and raises on all its ranks what would be silently wrong."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.core.mesh import AXES
from hyper_parallel.distributed.common.agreement import Claim, agree
from hyper_parallel.distributed.common.topology import MODEL_AXES, Topology
from hyper_parallel.distributed.common.wrapping import Forward, as_keywords, changed, wrap_forward
from hyper_parallel.distributed.encoder_parallel.whole_batches import BatchEncoder
from hyper_parallel.distributed.split_model.later_changes import LaterChanges


class CallGuard:
    """`bodies` are the models inside the model, such as its decoder, which users call too."""

    def __init__(
        self, model: nn.Module, topology: Topology, bodies: list[nn.Module], encoder: BatchEncoder | None
    ) -> None:
        """Comes last, so that its hook and its wrapper are the outermost."""
        self._model, self._topology, self._encoder = model, topology, encoder
        # All ranks that would wait for one that has raised. Without a tower, dp replicas run on their own.
        self._axes = AXES if encoder else (*MODEL_AXES, "fsdp") if topology.size(*MODEL_AXES) > 1 else ()
        self._is_checked = self._has_passed_the_hooks = False
        model.register_forward_pre_hook(self._before, prepend=True, with_kwargs=True)
        model.register_forward_hook(self._after, always_call=True)
        wrap_forward(model, self._run_model)
        for body in bodies:
            wrap_forward(body, partial(self._run_body, body))
        self.changes = LaterChanges(model, topology)

    @property
    def is_in_a_call(self) -> bool:
        return self._is_checked

    def already_checked(self) -> AbstractContextManager[None]:
        """For a loop whose ranks have compared their inputs. Its calls then cost no exchange."""
        return changed(self, "_is_checked", True)

    def _before(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._is_checked:
            self._check(model, args, kwargs)
        self._has_passed_the_hooks = True

    def _after(self, *_: Any) -> None:
        self._has_passed_the_hooks = False  # also where a later hook has raised

    def _run_model(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not self._has_passed_the_hooks:  # a call of `forward` itself, as PEFT makes
            return self._model(*args, **kwargs)
        self._has_passed_the_hooks = False
        with self.already_checked():
            return forward(*args, **kwargs)

    def _run_body(self, body: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_checked:
            axes = [axis for axis in ("pp", "dp", "fsdp", "cp") if self._topology.size(axis) > 1]
            if self._topology.always_sharded:
                axes.append("mixed_precision or cpu_offload")
            if axes:
                raise RuntimeError(
                    f"under {axes[0]} a part of the model can't be called on its own; call the model"
                )
            self._check(body, args, kwargs)
        with self.already_checked():
            return forward(*args, **kwargs)

    @torch.compiler.disable
    def _check(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        def check() -> tuple[None, Claim]:
            if torch.is_grad_enabled():
                self.changes.require_none(self._model)
            else:
                self.changes.added.make_equal()
            call = as_keywords(module.forward, args, kwargs) | {"training": torch.tensor(module.training)}
            if self._encoder:  # first, since its errors name the image
                self._encoder.parse_images(call)
            return None, Claim([call], sketched=float_inputs(call))

        agree(self._topology, "the model's inputs or modes", check, axes=self._axes)


def float_inputs(call: Mapping[str, Any]) -> list[Tensor]:
    """The rows' own floats. Pixels are compared where the tower runs."""
    given = (call.get(name) for name in ("inputs_embeds", "labels"))
    return [each for each in given if isinstance(each, Tensor) and each.is_floating_point()]
