import json
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from conformance.families.catalogue import FAMILIES
from conformance.families.reference import build_reference
from conformance.families.subject import Subject
from hyper_parallel.tools.model_integration.structure_inventory import build_model_inventory, diff_inventories

UNSET = object()


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.second = self.first = nn.Linear(2, 3, bias=False)
        self.frozen = nn.Parameter(torch.ones(1), requires_grad=False)
        self.register_buffer("table", torch.ones(2), persistent=False)
        self.register_buffer("count", torch.zeros((), dtype=torch.long))
        self.first.register_buffer("count", self.count, persistent=False)

    def forward(self, x: torch.Tensor, act=lambda x: x, *, cache=UNSET, names=frozenset("cab"), **kwargs):
        return x


def test_shared_modules_and_tensors():
    inventory = build_model_inventory(Shared().eval())
    assert [module["fqn"] for module in inventory.modules] == ["<root>", "second", "first"]
    assert inventory.modules[1] == {
        "fqn": "second",
        "type": "torch.nn.modules.linear.Linear",
        "forward_signature": "(input)",
        "training": False,
    }
    assert inventory.parameters[0] == {
        "fqn": "first.weight",
        "aliases": ["first.weight", "second.weight"],
        "shape": [3, 2],
        "dtype": "torch.float32",
        "device": "cpu",
        "requires_grad": True,
        "is_meta": False,
        "layout": None,
    }
    assert [(entry["fqn"], entry["requires_grad"]) for entry in inventory.parameters[1:]] == [
        ("frozen", False)
    ]
    assert {entry["fqn"]: entry["persistent"] for entry in inventory.buffers} == {
        "count": True,
        "table": False,
    }
    assert inventory.aliases == {
        "parameters": [["first.weight", "second.weight"]],
        "buffers": [["count", "first.count", "second.count"]],
    }
    assert inventory.config == {}


def test_signatures_hold_no_address_or_hash_order():
    assert build_model_inventory(Shared()).modules[0]["forward_signature"] == (
        f"(x, act='{__name__}.<lambda>', *, cache='<builtins.object>', names=['a', 'b', 'c'], **kwargs)"
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_a_transformers_model_survives_json_and_pickle(family):
    model = build_reference(Subject(FAMILIES[family]))
    model.config.limits = (0.0, float("inf"))
    inventory = build_model_inventory(model, source=Path("here"), checkpoint={"keys": ["a"]})
    text = json.dumps(inventory.to_dict(), allow_nan=False)
    assert json.loads(text) == inventory.to_dict()
    assert " at 0x" not in text
    assert pickle.loads(pickle.dumps(inventory)) == inventory
    assert inventory.source == Path("here")
    assert inventory.config["model_type"] in (family, f"{family}_text")
    persistent = [entry for entry in inventory.buffers if entry["persistent"]]
    assert {name for entry in inventory.parameters + persistent for name in entry["aliases"]} == set(
        model.state_dict()
    )


def test_no_model():
    with pytest.raises(ValueError, match="model='gpt2'"):
        build_model_inventory("gpt2")


def _placed_inventory():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("fsdp", "tp"))
    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.Linear(5, 3))
    model[0].weight = nn.Parameter(distribute_tensor(model[0].weight.detach(), mesh["tp"], [Shard(0)]))
    fully_shard(model[0], mesh=mesh["fsdp"])
    model[1].weight = nn.Parameter(distribute_tensor(model[1].weight.detach(), mesh, [Replicate(), Shard(1)]))
    model[1].bias = nn.Parameter(DTensor.from_local(model[1].bias.detach(), mesh["tp"], [Partial()]))
    return build_model_inventory(model)


def test_dtensors(ranks):
    inventory, *others = ranks(4).run(_placed_inventory)
    assert others == [inventory] * 3
    strided, bias, weight = inventory.parameters
    assert weight["shape"] == [3, 5]
    assert weight["layout"] == {
        "mesh_dim_names": ["fsdp", "tp"],
        "mesh_shape": [2, 2],
        "placements": ["Replicate()", "Shard(1)"],
    }
    assert bias["layout"]["placements"] == ["Partial(sum)"]
    assert strided["layout"]["placements"] == ["StridedShard(0, split_factor=2)", "Shard(0)"]
    plain = build_model_inventory(nn.Sequential(nn.Linear(4, 8, bias=False), nn.Linear(5, 3)))
    categories = {found.path: found.category for found in diff_inventories(plain, inventory)}
    assert categories["parameters.1.weight"] == "generic_hf_supported"
    assert categories["parameters.1.bias"] == "framework_contract_gap"
