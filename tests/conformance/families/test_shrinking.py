import functools
import json

import pytest
import torch

from conformance.families.reference import build_reference, reference_config
from conformance.families.shrinking import shrunk_family
from conformance.families.shrinking.counts import divided_alike
from conformance.families.subject import Family, Subject, as_fields
from conformance.families.usage import GROUPED_EXPERTS
from conformance.plan.cells import default_cells
from conformance.ports.hyper_parallel.axes import AXES_BY_FAMILY
from tests.running import ROOT


def stored(name):
    return json.loads((ROOT / f"fixtures/configs/{name}.json").read_bytes())


def shrink(values):
    blank = Family(values["model_type"], sees_images=values["model_type"] == "qwen2_5_vl")
    return shrunk_family(blank, values, ())


@functools.cache
def family(name):
    return shrink(stored(name))


def small(name):
    return reference_config(Subject(family(name)))


@pytest.mark.parametrize("original", [3, 9, 71, 128, 50257, 128256, 151936])
def test_the_ranks_divide_a_small_count_as_they_divide_the_original(original):
    count = divided_alike(original, 8)
    assert count < 20
    assert [count % ranks == 0 for ranks in (2, 3, 4)] == [original % ranks == 0 for ranks in (2, 3, 4)]


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("llama-3.1-70b", 71),
        ("qwen3-235b-a22b", 235),
        ("deepseek-v3", 671),
        ("mixtral-8x22b", 141),
        ("gemma-3-27b", 27),
        ("gpt-oss-120b", 117),
        ("phi-3-mini-128k", 4),
        ("qwen2.5-vl-72b", 73),
    ],
)
def test_the_heads_keep_their_ratios(name, billions):
    def ratios(values):
        heads, kv_heads = values["num_attention_heads"], values["num_key_value_heads"]
        size = values.get("v_head_dim") or values.get("head_dim") or values["hidden_size"] // heads
        return heads / kv_heads, kv_heads % 4, size * heads == values["hidden_size"]

    original, shrinkage = stored(name), family(name).shrinkage
    assert ratios(small(name).get_text_config().to_dict()) == ratios(original.get("text_config", original))
    assert round(shrinkage.weights_before / 1e9) == billions
    weights = sum(each.numel() for each in build_reference(Subject(family(name))).parameters())
    assert weights == shrinkage.weights_after < 10**6
    assert not any("no small layer" in note for note in shrinkage.notes)


def test_deepseek_keeps_its_dense_layers_and_its_routing():
    config, layers = small("deepseek-v3"), build_reference(Subject(family("deepseek-v3"))).model.layers
    assert [hasattr(layer.mlp, "experts") for layer in layers] == [False, False, False, True]
    assert (config.n_group, config.topk_group, config.num_experts_per_tok) == (8, 4, 8)
    assert config.n_routed_experts // 8 * 4 > 8
    assert config.qk_rope_head_dim < config.qk_nope_head_dim == config.v_head_dim
    assert not hasattr(config, "quantization_config")
    assert "quantization_config is dropped" in family("deepseek-v3").shrinkage.notes[0]


def test_grouped_experts_still_run_in_bfloat16():
    model = build_reference(Subject(family("deepseek-v3"), GROUPED_EXPERTS, dtype="bfloat16"))
    assert model(torch.arange(8)[None]).logits.isfinite().all()


def test_the_towers_and_the_patterns_are_kept():
    gemma, qwen = small("gemma-3-27b"), small("qwen2.5-vl-72b")
    assert gemma.text_config.layer_types == ["sliding_attention"] * 5 + ["full_attention"]
    assert family("gemma-3-27b").images
    assert (qwen.vision_config.depth, qwen.vision_config.fullatt_block_indexes) == (2, [1])
    assert qwen.text_config.rope_parameters["mrope_section"] == [1, 1, 2]


def test_a_kind_of_layer_that_comes_late_is_kept():
    config = reference_config(
        Subject(shrink({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 21}))
    )
    assert (config.layer_types, config.max_window_layers) == (["full_attention", "sliding_attention"], 1)


def test_special_tokens_stay_equal_and_a_window_that_never_applies_stays():
    config = small("phi-3-mini-128k")
    assert config.bos_token_id == 1 < config.pad_token_id == config.eos_token_id < config.vocab_size
    assert config.sliding_window == 262144


def change_in_logits(family, fields):
    ids = torch.arange(28)[None]
    with torch.no_grad():
        ours, other = (build_reference(Subject(family, overrides=each))(ids).logits for each in ((), fields))
    return (ours - other).abs().max() / ours.abs().max()


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("llama-3.1-70b", {"rope_parameters.factor": 1.0}),
        ("gpt-oss-120b", {"rope_parameters.beta_slow": 1e-6, "rope_parameters.beta_fast": 1e-5}),
        ("gpt-oss-120b", {"sliding_window": 128}),
        ("gpt-oss-120b", {"swiglu_limit": 7.0}),
        ("gemma-3-27b", {"text_config.rope_parameters.full_attention.factor": 1.0}),
    ],
)
def test_a_setting_shows_in_the_judges_rows(name, fields):
    assert change_in_logits(family(name), as_fields(fields)) > 1e-3


def test_scaling_that_would_not_show_is_brought_within_reach():
    values = stored("llama-3.1-70b")
    values["rope_scaling"]["original_max_position_embeddings"] = 65536
    assert change_in_logits(shrink(values), as_fields({"rope_parameters.factor": 1.0})) > 1e-3
    assert small("llama-3.1-70b").rope_parameters["original_max_position_embeddings"] == 8192


def test_query_scaling_beyond_the_original_context_shows():
    values = {"model_type": "ministral3", "num_hidden_layers": 34}
    assert change_in_logits(shrink(values), as_fields({"rope_parameters.llama_4_scaling_beta": 0.0})) > 1e-3


def test_derived_fields_follow_the_users_own():
    fields = as_fields({"num_hidden_layers": 4, "qk_nope_head_dim": 4})
    config = reference_config(Subject(family("deepseek-v3"), overrides=fields))
    assert config.qk_head_dim == 4 + config.qk_rope_head_dim


def test_the_plan_takes_the_users_model_to_every_axis_and_flips_no_switch():
    mixtral = family("mixtral-8x22b")
    cells = default_cells(mixtral, frozenset(AXES_BY_FAMILY["mixtral"]))
    axes = {axis for cell in cells if cell.variant.name == "base" for axis in cell.mesh.names}
    assert axes == set(AXES_BY_FAMILY["mixtral"])
    changed = {key for cell in cells for key, _ in cell.variant.fields}
    assert changed == {"attn_implementation", "experts_implementation"}
