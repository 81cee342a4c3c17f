import pytest

from tests.hyper_parallel.trainer.runs import Comparison


@pytest.fixture(scope="session")
def compare(ranks, tmp_path_factory):
    return Comparison(ranks, tmp_path_factory)
