"""Keeps transformers' hub kernels off the modules that the library has split.

A loaded model applies its kernels again at each change of mode, which sets or removes a module's `forward`.
A kernel may also read a block's weights without calling its parts, and so skip their collectives.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

_MARK = "_hyper_parallel_takes_no_kernel"


@dataclass(frozen=True)
class _UnlessMarked:
    """A class's condition for taking a kernel. For all other modules it answers as before."""

    earlier: Callable[[nn.Module], bool] | None

    def __call__(self, module: nn.Module) -> bool:
        return _MARK not in vars(module) and (self.earlier is None or self.earlier(module))


def keep_kernels_off(module: nn.Module) -> None:
    """Kernels for the module's parts, and for the functions that it calls, still apply."""
    kind: Any = type(module)
    if not hasattr(kind, "kernel_layer_name") or _MARK in vars(module):
        return
    from kernels import replace_kernel_forward_from_hub

    vars(module)[_MARK] = True
    if vars(module).pop("_kernel_repo", None):  # private: the module has a kernel already
        del vars(module)["forward"]
    if not isinstance(condition := getattr(kind, "kernel_condition", None), _UnlessMarked):
        replace_kernel_forward_from_hub(kind, kind.kernel_layer_name, _UnlessMarked(condition))
