import torch
from torch import nn

import conformance


def tagger(width=32, bias=True):
    return nn.Sequential(nn.Linear(10, width, bias), nn.GELU(), nn.Linear(width, 6, bias))


def tagger_batch(index, generator):
    return {"input": torch.randn(4, 5 + index, 10, generator=generator)}


TAGGER = conformance.Family("tagger", tagger, tagger_batch, variants={"no_bias": {"bias": False}})


def pytest_hp_families():
    return [TAGGER]
