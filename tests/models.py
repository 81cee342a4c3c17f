"""Small references and batches for the library's tests."""

import copy
import functools

import torch
from torch.distributed.tensor import DTensor

from conformance.families.batches import make_batch
from conformance.families.catalogue import FAMILIES
from conformance.families.reference import build_reference
from conformance.families.subject import Subject, as_fields
from hyper_parallel import build_mesh, parallelize

mesh_of = functools.cache(build_mesh)


def small_model(family="qwen3", **fields):
    return build_reference(Subject(FAMILIES[family], overrides=as_fields(fields)))


def small_batch(name, family="qwen3"):
    return make_batch(Subject(FAMILIES[family]), name, 0).inputs


def labelled(name, shard=0):
    batch = make_batch(Subject(FAMILIES["qwen3"]), name, shard)
    return {**batch.inputs, "labels": batch.labels}


def beside(reference, mesh, **options):
    """A parallel copy, and the reference."""
    return parallelize(copy.deepcopy(reference), mesh_of(mesh), **options), reference


def assert_close(found, expected):
    found = found.full_tensor() if isinstance(found, DTensor) else found
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


def assert_same_gradients(model, reference):
    for name, parameter in model.named_parameters():
        expected = reference.get_parameter(name)
        assert (parameter.grad is None) == (expected.grad is None), name
        if expected.grad is not None:
            assert_close(parameter.grad, expected.grad)
