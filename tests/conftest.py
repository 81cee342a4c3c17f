import pytest

from conformance.ranks.launcher import Server
from conformance.ranks.pool import RankPool

PRELOAD = ["conformance.ranks.group", "torch.distributed.tensor", "transformers.models.qwen3.modeling_qwen3"]


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """More would spin on the cores of another worker's ranks. Not by a variable, which ranks inherit."""
    import torch  # here, since a run of the plugin loads this file too

    torch.set_num_threads(1)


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
