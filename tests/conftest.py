import os

import pytest

from conformance.ranks.launcher import Server
from conformance.ranks.pool import RankPool

# Before any test imports torch. Its threads would spin on cores that another worker's ranks have taken.
os.environ.setdefault("OMP_NUM_THREADS", "1")

PRELOAD = ["conformance.ranks.group", "torch.distributed.tensor", "transformers.models.qwen3.modeling_qwen3"]


@pytest.fixture(scope="session")
def launcher():
    server = Server(PRELOAD)
    yield server.launcher
    server.close()


@pytest.fixture(scope="session")
def ranks(launcher):
    """`ranks(n).run(function, *args)` calls a module-level function on n warm gloo ranks."""
    pools = {}
    yield lambda size: pools.setdefault(size, RankPool(launcher, size, timeout=60))
    for pool in pools.values():
        pool.close()
