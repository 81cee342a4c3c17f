from conftest import TAGGER
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import conformance


def split_tagger(model, mesh):
    return parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})


def test_split_tagger():
    conformance.assert_conforms(split_tagger, TAGGER, mesh="tp=2")
