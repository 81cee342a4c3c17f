import json
from collections import Counter
from contextlib import nullcontext

import pytest
import transformers

import hyper_parallel
from hyper_parallel.cli.main import main
from hyper_parallel.distributed.weights.parameters import local_part
from tests.models import labelled, mesh_of, small_model

_models = []


def plan(capsys, folder, mesh, *more):
    code = main(["plan", str(folder), "--mesh", mesh, "--json", *more])
    return code, json.loads(capsys.readouterr().out)


def build(family, mesh, options):
    _models[:] = [
        hyper_parallel.parallelize(small_model(family, tie_word_embeddings=True), mesh_of(mesh), **options)
    ]
    return {name: list(local_part(weight).shape) for name, weight in _models[0].named_parameters()}


def step():
    with (
        pytest.MonkeyPatch.context() as patch
    ):  # so that each exchange shows as the collective that it stands for
        patch.setattr("hyper_parallel.distributed.training.train_step.exchanging_directly", nullcontext)
        hyper_parallel.train_step(_models[0], labelled("unmasked"))


@pytest.mark.parametrize(
    ("family", "mesh", "options"),
    [
        ("qwen2_moe", "tp=2", {}),
        ("phi3", "tp=2", {"sp": True}),
        ("qwen3", "cp=2", {}),
        ("qwen3_5", "cp=2", {}),
        ("qwen3_moe", "fsdp=2,tp=2", {"ep": 2}),
        ("qwen3", "dp=2,fsdp=2", {}),
    ],
)
def test_the_plan_is_what_real_ranks_hold_and_do(ranks, capsys, tmp_path, family, mesh, options):
    small_model(family, tie_word_embeddings=True).config.save_pretrained(tmp_path)
    code, planned = plan(
        capsys, tmp_path, mesh + "".join(f",{key}={int(value)}" for key, value in options.items())
    )
    pool = ranks(planned["ranks"])
    shapes = pool.run(build, family, mesh, options)[0]
    assert (code, {name: each["local_shape"] for name, each in planned["parameters"].items()}) == (0, shapes)
    pool.run(step)
    made = Counter(call.op for call in pool.journals()[0] if "agreement.py" not in call.caller)
    made["all_reduce"] -= mesh.count("dp=")  # of the loss
    listed = Counter()
    for each in planned["stages"][0]["collectives"]:
        listed[each["op"]] += each["count"]
    assert listed == made


def test_a_large_model_on_many_ranks_needs_none(capsys, tmp_path):
    sizes = {"hidden_size": 4096, "num_attention_heads": 64, "head_dim": 128, "moe_intermediate_size": 1536}
    transformers.Qwen3MoeConfig(num_hidden_layers=94, **sizes).save_pretrained(tmp_path)
    code, planned = plan(capsys, tmp_path, "pp=2,fsdp=64,tp=4,ep=32", "--dtype", "bfloat16")
    assert (code, planned["ranks"], planned["parameter_count"] // 10**9) == (0, 512, 235)
    assert planned["bytes_on_rank"] == pytest.approx(2 * planned["parameter_count"] / 512, rel=0.01)
    assert planned["parameters"]["model.layers.93.self_attn.q_proj.weight"]["layout"] == [
        ["tp", "fsdp"],
        "None",
    ]


def test_a_refused_mesh_exits_with_1_and_a_wrong_one_with_2(capsys, tmp_path):
    small_model().config.save_pretrained(tmp_path)
    assert plan(capsys, tmp_path, "pp=3") == (1, {"refused": "pp=3 is more stages than the model's 2 layers"})
    assert main(["plan", str(tmp_path), "--mesh", "tp=2,ep=3"]) == 2
