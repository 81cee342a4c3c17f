"""A model's own methods, called after it is split, do what they do on the plain model, or raise."""

import copy
from types import MethodType

import kernels
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

from hyper_parallel import parallelize
from tests.models import (
    assert_close,
    assert_same_gradients,
    beside,
    labelled,
    mesh_of,
    small_batch,
    small_model,
)

METHODS = [
    lambda model: model.train(),
    lambda model: model.eval().train().to("cpu"),
    lambda model: model.tie_weights(),
    lambda model: model.resize_token_embeddings(96),
    lambda model: model.set_attn_implementation("eager"),
    lambda model: model.activation_checkpointing_enable(),
    lambda model: model.reset_kernels(),
]


def step_beside(model, reference):
    for each in (model, reference):
        each.zero_grad()
        each(**labelled("unmasked"), use_cache=False).loss.backward()
    assert_same_gradients(model, reference)


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")


def call_each_method(folder, mesh, options):
    model, reference = parallelize(loaded(folder), mesh_of(mesh), **options), loaded(folder)
    for method in METHODS:
        method(model)
        method(reference)
        step_beside(model, reference)


@pytest.mark.parametrize(
    ("family", "mesh", "options"),
    [
        ("qwen3_5", "tp=2", {}),
        ("qwen3_5_moe", "tp=2", {}),
        ("qwen3_moe", "cp=2", {"ep": 2}),
        ("qwen3", "pp=2", {}),
    ],
    ids=str,
)
def test_a_loaded_models_methods_undo_nothing(ranks, tmp_path, family, mesh, options):
    small_model(family, tie_word_embeddings=True).save_pretrained(tmp_path)
    ranks(2).run(call_each_method, tmp_path, mesh, options)


class Zeros(nn.Module):
    def forward(self, hidden_states, cache=None, attention_mask=None, **kwargs):
        return torch.zeros_like(hidden_states)


class Repository:
    def load(self):
        return Zeros


def with_a_kernel_for_a_split_block():
    reference, mode = small_model("qwen3_5"), kernels.Mode.TRAINING
    model, plain = copy.deepcopy(reference), copy.deepcopy(reference)
    block = model.model.layers[0].linear_attn
    with kernels.use_kernel_mapping({"Qwen3_5GatedDeltaNet": {"cpu": Repository()}}, inherit_mapping=False):
        kernels.kernelize(model, mode=mode, device="cpu")
        assert block.forward.__func__ is Zeros.forward
        step_beside(parallelize(model, mesh_of("tp=2")), reference)
        step_beside(kernels.kernelize(model, mode=mode, device="cpu"), reference)
        kernels.kernelize(plain, mode=mode, device="cpu")
    assert plain.model.layers[0].linear_attn.forward.__func__ is Zeros.forward


def test_a_split_block_takes_no_kernel_and_a_plain_one_still_does(ranks):
    ranks(2).run(with_a_kernel_for_a_split_block)


def refused_methods(mesh):
    model, reference = beside(small_model(pad_token_id=90), mesh)
    step_beside(model, reference)
    model.config.tie_word_embeddings = True
    refused = [
        (lambda: model.to_empty(device="cpu"), "to_empty can't initialise"),
        (model.init_weights, "init_weights can't initialise"),
        (lambda: model.apply(model._init_weights), "can't initialise"),
        (lambda: model.resize_token_embeddings(100), "before parallelize"),
        (lambda: model.resize_token_embeddings(96, pad_to_multiple_of=64), "before parallelize"),
        (model.tie_weights, "tie it before"),
    ]
    if mesh == "dp=2":
        refused.append((model.bfloat16, "has run can't change from torch.float64 to torch.bfloat16"))
    for method, words in refused:
        with pytest.raises(NotImplementedError, match=words):
            method()
    step_beside(model, reference)


@pytest.mark.parametrize("mesh", ["tp=2", "dp=2", "pp=2"])
def test_methods_that_a_split_model_lacks_raise_and_change_nothing(ranks, mesh):
    ranks(2).run(refused_methods, mesh)


def split_an_empty_model():
    with torch.device("meta" if dist.get_rank() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(small_model(pad_token_id=90).config)
    with pytest.raises(NotImplementedError, match=r"embed_tokens\.weight is on the meta device"):
        parallelize(model, mesh_of("tp=2"))
    assert type(model.lm_head.weight) is nn.Parameter


def test_a_model_on_the_meta_device_is_refused_on_every_rank(ranks):
    ranks(2).run(split_an_empty_model)


def replace_a_forward():
    model, reference = beside(small_model(), "tp=2")
    mlp = model.model.layers[0].mlp
    ours = mlp.forward
    mlp.forward = lambda x: ours(x)
    step_beside(model, reference)
    mlp.forward = MethodType(type(mlp).forward, mlp)  # as Liger patches an instance
    with pytest.raises(ValueError, match="forward of a Qwen3MLP was replaced"):
        step_beside(model, reference)


def test_a_forward_may_be_wrapped_but_not_replaced(ranks):
    ranks(2).run(replace_a_forward)


def chunked_prefill(mesh, fields):
    model, reference = beside(small_model(**fields), mesh)
    options = {"cache_implementation": "static", "prefill_chunk_size": 8, "max_new_tokens": 4}
    ids = small_batch("unmasked")["input_ids"]
    assert model.generate(ids, **options).equal(reference.generate(ids, **options))


@pytest.mark.parametrize(
    ("mesh", "fields"),
    [
        ("tp=2", {}),
        ("tp=2", {"num_attention_heads": 3, "num_key_value_heads": 3}),
        ("pp=2", {}),
        ("cp=2", {}),
    ],
    ids=str,
)
def test_a_static_cache_is_filled_in_chunks(ranks, mesh, fields):
    ranks(2).run(chunked_prefill, mesh, fields)


def replace_a_hooked_module():
    model = small_model("phi3")
    with model.model.layers[1].self_attn.register_forward_hook(print):  # noqa: SIM117
        with pytest.raises(ValueError, match="Phi3Attention has a hook"):
            parallelize(model, mesh_of("tp=2"))
    parallelize(model, mesh_of("tp=2"))


def test_a_replacement_drops_no_hook_of_the_users(ranks):
    ranks(2).run(replace_a_hooked_module)


def attention_weights(family, heads, options):
    reference = small_model(family, num_attention_heads=heads, num_key_value_heads=1)
    reference.set_attn_implementation("eager")
    model, _ = beside(reference, "tp=2", **options)
    found, expected = (each(**small_batch("unmasked"), output_attentions=True) for each in (model, reference))
    assert_close(found.attentions, expected.attentions)
    for output in (found, expected):
        (output.attentions[0].square().mean() + output.logits.mean()).backward()
    assert_same_gradients(model, reference)
    with pytest.raises(NotImplementedError, match="output_attentions is not available under cp"):
        beside(reference, "cp=2")[0](**small_batch("unmasked"), output_attentions=True)


@pytest.mark.parametrize(
    ("family", "heads", "options"), [("qwen3", 1, {}), ("qwen3", 3, {"sp": True}), ("phi3", 4, {})], ids=str
)
def test_output_attentions_has_all_heads(ranks, family, heads, options):
    ranks(2).run(attention_weights, family, heads, options)
