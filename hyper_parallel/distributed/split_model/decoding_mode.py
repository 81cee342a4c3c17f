"""Decoding is many tiny calls, so what each call costs beside its arithmetic decides the speed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn
from torch.distributed.fsdp import FSDPModule

from hyper_parallel.core.direct import exchanging_directly
from hyper_parallel.distributed.common.state import state_of
from hyper_parallel.distributed.data_parallel.policies import Sharder
from hyper_parallel.distributed.split_model.call_guard import CallGuard
from hyper_parallel.distributed.weights.local_view import keeping_local_views


@contextmanager
def decoding(model: nn.Module) -> Iterator[None]:
    """Weights are gathered once and not for each token, unless fsdp or offload ask to spare the memory."""
    state = state_of(model)
    with ExitStack() as stack:
        stack.enter_context(exchanging_directly())
        if state:
            state.require(CallGuard).changes.added.make_equal()
            stack.enter_context(state.require(CallGuard).already_checked())
        if state and state.topology.size("fsdp") == 1 and not state.require(Sharder).offloads:
            units = [module for module in model.modules() if isinstance(module, FSDPModule)]
            for unit in units:
                stack.callback(unit.reshard)
                stack.callback(unit.set_reshard_after_forward, True, recurse=False)
                unit.set_reshard_after_forward(False, recurse=False)
            if not units:
                stack.enter_context(keeping_local_views(model))
        yield
