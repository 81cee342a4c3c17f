"""Under pp, the modules of the other stages, without their values.

peft decides by the modules that it finds: what "all-linear" means, whether a target exists, what is tied, and
which random numbers each adapter gets. With these in their places, every stage decides as one process would.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from hyper_parallel.distributed.adapters.plain_copies import empty_copy
from hyper_parallel.distributed.pipeline_parallel.stage import Elsewhere

Place = tuple[nn.Module, str]


class OtherStages:
    def __init__(self, whole: nn.Module) -> None:
        """Takes the model while it still has all its modules."""
        self._model = whole
        self._absent: dict[Place, nn.Module] = {
            (parent, name): child for parent in whole.modules() for name, child in parent.named_children()
        }
        self._is_shown = False

    def keep_the_dropped(self) -> None:
        own = set(self._model.modules())
        self._absent = {
            (parent, name): empty_copy(child)
            for (parent, name), child in self._absent.items()
            if parent in own and isinstance(getattr(parent, name, None), Elsewhere)
        }

    def modules(self) -> set[nn.Module]:
        return {part for module in self._absent.values() for part in module.modules()}

    @contextmanager
    def shown(self) -> Iterator[None]:
        """What is put in the place of one of them in the block is there again in the next."""
        if self._is_shown:
            yield
            return
        stand_ins, self._is_shown = self._swap(self._absent), True
        try:
            yield
        finally:
            self._absent, self._is_shown = self._swap(stand_ins), False
            self._drop_values()

    @staticmethod
    def _swap(modules: dict[Place, nn.Module]) -> dict[Place, nn.Module]:
        earlier = {place: getattr(*place) for place in modules}
        for (parent, name), module in modules.items():
            setattr(parent, name, module)
        return earlier

    def _drop_values(self) -> None:
        for module in self.modules().difference(self._model.modules()):
            for name, weight in list(module.named_parameters(recurse=False)):
                if not weight.is_meta:
                    setattr(module, name, nn.Parameter(weight.detach().to("meta"), weight.requires_grad))
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to("meta"))
