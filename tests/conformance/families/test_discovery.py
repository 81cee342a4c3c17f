import functools
import pickle
import re
from dataclasses import replace

import pytest
import torch
import transformers
from torch.nn.modules.module import register_module_parameter_registration_hook

from conformance.families.discovery import causal_lm_types, discover_family, types_with_tp_plan
from conformance.families.discovery.special_cases import SPECIAL_CASES
from conformance.families.reference import build_reference, reference_config
from conformance.families.subject import BASE, Subject, as_fields
from conformance.families.usage import OF_EVERY_MODEL
from conformance.findings import Skip

# Dense and MoE with latent attention, linear attention, KV sharing, a nested config, other field names.
UNLIKE_TYPES = ["deepseek_v3", "qwen3_next", "gemma3n_text", "llama4", "gptj"]
SMALL_QWEN2 = as_fields(
    {
        "vocab_size": 96,
        "hidden_size": 64,
        "intermediate_size": 80,
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
    }
)

discovered = functools.cache(discover_family)


def variants_of(*arguments):
    return {variant.name: variant for variant in discovered(*arguments).variants}


def parts_of(model):
    modules = {(re.sub(r"\d+", "*", name), type(module)) for name, module in model.named_modules()}
    return modules | {re.sub(r"\d+", "*", name) for name, _ in model.named_parameters()}


def test_the_types_with_a_tp_plan_are_causal_lms():
    assert {"llama", "apertus"} <= set(types_with_tp_plan()) <= set(causal_lm_types()) - {"gpt2"}


def test_special_cases_name_real_types():
    assert all(model_type in transformers.CONFIG_MAPPING for model_type in SPECIAL_CASES)


@pytest.mark.parametrize("model_type", UNLIKE_TYPES)
def test_a_shrunk_model_is_small_and_has_every_part_of_the_full_one(model_type):
    small = build_reference(Subject(discovered(model_type)))
    with torch.device("meta"):
        full = transformers.AutoModelForCausalLM.from_config(transformers.CONFIG_MAPPING[model_type]())
    assert parts_of(small) == parts_of(full)
    assert small.num_parameters() < 500_000
    assert all(size % 4 == 0 or size == 1 for weight in small.parameters() for size in weight.shape)


@pytest.mark.parametrize("model_type", UNLIKE_TYPES)
def test_a_family_is_plain_data_with_names_fit_for_case_ids(model_type):
    family = discovered(model_type)
    assert pickle.loads(pickle.dumps(family)) == family
    assert family.variants[0] == BASE
    assert len(variants_of(model_type)) == len(family.variants)
    assert all(re.fullmatch(r"[\w+]+", variant.name) for variant in family.variants)


def test_kinds_of_attention_and_a_short_window_are_kept():
    config = reference_config(Subject(discovered("gemma3n_text")))
    assert config.layer_types == ["sliding_attention", "full_attention"] * 2
    assert config.num_kv_shared_layers == 2
    assert config.sliding_window < 8


def test_given_fields_are_kept_and_get_their_variants():
    assert discovered("qwen2", SMALL_QWEN2).fields == SMALL_QWEN2
    variants = variants_of("qwen2", SMALL_QWEN2).values()
    assert {variant for variant in variants if variant.about_usage} == set(OF_EVERY_MODEL)
    assert {variant.name for variant in variants if not variant.about_sizes and not variant.about_usage} == {
        "sequence_length",
        "tie_word_embeddings",
        "pad_token_id",
        "head_dim",
        "use_sliding_window",
    }
    assert {variant.name for variant in variants if variant.about_sizes} == {
        "base",
        "num_key_value_heads",
        "num_key_value_heads_2",
        "num_attention_heads",
        "num_attention_heads_6",
        "vocab_size",
        "intermediate_size",
    }


def test_switches_that_change_only_the_computation_are_found():
    variants = variants_of("deepseek_v3")
    assert {"norm_topk_prob", "rope_interleave", "q_lora_rank"} <= variants.keys()
    assert not {"use_cache", "output_router_logits"} & variants.keys()


def test_experts_get_their_hard_variants():
    variants = variants_of("deepseek_v3")
    assert variants["n_routed_experts"].fields == as_fields({"n_routed_experts": 6})
    assert dict(variants["n_routed_experts+num_experts_per_tok"].fields)["num_experts_per_tok"] == "1"


def test_a_variant_that_the_reference_cannot_run_is_left_out():
    assert "num_key_value_heads" not in variants_of("deepseek_v3")


def test_variants_reach_into_a_nested_config():
    subject = Subject(discovered("llama4"))
    biased = replace(subject, variant=variants_of("llama4")["attention_bias"])
    assert build_reference(biased).num_parameters() > build_reference(subject).num_parameters()


def test_discovery_neither_reads_nor_changes_the_callers_state():
    state = torch.manual_seed(123).get_state()
    with torch.no_grad():
        again = discover_family("gptj")
    assert torch.equal(torch.get_rng_state(), state)
    assert again == discovered("gptj")


@pytest.mark.parametrize(("model_type", "fields"), [("blt", None), ("llama", ())])
def test_a_model_that_stays_large_is_skipped_without_allocation(model_type, fields):
    devices = set()

    def refuse_real_weights(module, name, parameter):
        devices.add(parameter.device.type)
        assert parameter.is_meta

    with (
        register_module_parameter_registration_hook(refuse_real_weights),
        pytest.raises(Skip, match=r"still has [\d,]+ weights"),
    ):
        discover_family(model_type, fields)
    assert devices == {"meta"}


def test_a_type_that_has_no_known_head_is_skipped():
    with pytest.raises(Skip, match="no model 'detr' with a head that the judge knows"):
        discover_family("detr")
