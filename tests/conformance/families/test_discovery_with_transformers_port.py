"""transformers' own parallelism, on configs that discovery shrinks."""

import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from conformance.families.discovery.shrinking import shrink
from conformance.families.weights import cast_weights, randomise
from conformance.ports.transformers.port import TransformersPort

pytest.importorskip("accelerate", reason="transformers' distributed loading needs it")


def small_model(model_type, **fields):
    config_class = transformers.CONFIG_MAPPING[model_type]
    config = config_class(**shrink(config_class(), keep_text_tokens=False) | fields)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.float64, attn_implementation="eager", experts_implementation="eager"
    ).eval()


def mesh_of(axis):
    return init_device_mesh("cpu", (2,), mesh_dim_names=(axis,))


def compare_with_reference(axis, ep):
    reference = small_model("qwen3_moe")
    ids = torch.arange(16).view(2, 8)
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(tempfile, "tempdir", folder)
        model = TransformersPort().build(reference, mesh_of(axis), ep=ep)
        assert not list(Path(folder).glob("conformance-*"))
    assert model.config.distributed_config.ep_size == ep
    assert model.config._attn_implementation == "eager"
    assert any(isinstance(weight, DTensor) for weight in model.parameters())
    torch.testing.assert_close(model(ids).logits, reference(ids).logits, rtol=0, atol=1e-6)


def groups_made_by_a_second_build():
    mesh = mesh_of("tp")
    TransformersPort().build(small_model("qwen3"), mesh)
    before = dist.get_pg_count()
    TransformersPort().build(small_model("qwen3"), mesh)
    return dist.get_pg_count() - before


def compare_in_pure_float64(model_type):
    reference = small_model(model_type)
    randomise(reference, seed=0)
    cast_weights(reference, torch.float64)
    model = TransformersPort().build(reference, mesh_of("fsdp"))
    ids = torch.arange(8)[None]
    torch.testing.assert_close(model(ids).logits, reference(ids).logits, rtol=0, atol=1e-12)


def refusal(model_type, axis, ep, fields):
    with pytest.raises(NotImplementedError) as raised:
        TransformersPort().build(small_model(model_type, **fields), mesh_of(axis), ep=ep)
    return str(raised.value)


@pytest.mark.parametrize(("axis", "ep"), [("tp", 1), ("dp", 1), ("fsdp", 1), ("fsdp", 2), ("tp", 2)])
def test_the_port_has_the_references_weights_and_leaves_no_files(ranks, axis, ep):
    ranks(2).run(compare_with_reference, axis, ep)


# One makes float32 parameters, the other casts whole modules.
@pytest.mark.parametrize("model_type", ["deepseek_v3", "deepseek_v4"])
def test_float32_weights_follow_a_float64_reference(ranks, model_type):
    ranks(2).run(compare_in_pure_float64, model_type)


def test_builds_share_their_process_groups(ranks):
    assert ranks(2).run(groups_made_by_a_second_build) == [0, 0]


@pytest.mark.parametrize(
    ("model_type", "axis", "ep", "fields", "reason"),
    [
        ("qwen3", "cp", 1, {}, "no context parallelism"),
        ("qwen3", "pp", 1, {}, "pipeline"),
        ("qwen3", "fsdp", 2, {}, "has no `ep_plan`"),
        ("opt", "tp", 1, {}, "has no `tp_plan`"),
        ("qwen3_moe", "fsdp", 2, {"num_experts": 7}, "Cannot evenly shard 7 experts"),
        ("qwen3_moe", "dp", 2, {}, "`ep_size` must divide"),
    ],
)
def test_what_transformers_declines_is_refused(ranks, model_type, axis, ep, fields, reason):
    assert all(reason in message for message in ranks(2).run(refusal, model_type, axis, ep, fields))
