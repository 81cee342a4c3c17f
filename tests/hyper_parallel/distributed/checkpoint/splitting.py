"""Small models on the meshes that are hardest for checkpoints."""

import torch

from hyper_parallel import parallelize
from hyper_parallel.distributed.weights.parameters import local_part
from tests.models import mesh_of, small_model

# Nothing here divides by 2 or 4, and 3 experts leave one of 4 ranks with none.
ODD = {"vocab_size": 97, "intermediate_size": 83, "num_hidden_layers": 3, "tie_word_embeddings": True}
FIELDS = {"qwen3": ODD, "qwen2_moe": {**ODD, "num_experts": 3, "moe_intermediate_size": 27}}


def whole_model(family="qwen3", **fields):
    return small_model(family, **FIELDS.get(family, {}) | fields)


def mesh_and_options(text):
    """From "fsdp=2,tp=2 ep=2" or "pp=2 pp_layers=1+2"."""
    spec, *rest = text.split()
    options = {name: list(map(int, value.split("+"))) for name, value in (each.split("=") for each in rest)}
    return mesh_of(spec), {name: each if len(each) > 1 else each[0] for name, each in options.items()}


def split(model, text):
    mesh, options = mesh_and_options(text)
    return parallelize(model, mesh, **options)


def local_state(model):
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]
    return {name: local_part(tensor.detach()).clone() for name, tensor in tensors}


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
