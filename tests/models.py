"""Small references and batches for the library's tests."""

import torch
from torch.distributed.tensor import DTensor

from conformance.families.batches import make_batch
from conformance.families.catalogue import FAMILIES
from conformance.families.reference import build_reference
from conformance.families.subject import Subject, as_fields


def small_model(family="qwen3", **fields):
    return build_reference(Subject(FAMILIES[family], overrides=as_fields(fields)))


def small_batch(name, family="qwen3"):
    return make_batch(Subject(FAMILIES[family]), name, 0).inputs


def assert_close(found, expected):
    found = found.full_tensor() if isinstance(found, DTensor) else found
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


def assert_same_gradients(model, reference):
    for (name, parameter), expected in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert (parameter.grad is None) == (expected.grad is None), name
        if expected.grad is not None:
            assert_close(parameter.grad, expected.grad)
