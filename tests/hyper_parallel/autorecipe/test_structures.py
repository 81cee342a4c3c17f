"""Each structure once, on real ranks beside the plain model."""

import copy
import warnings

import pytest
import torch
import transformers

import hyper_parallel
from hyper_parallel import UnsplitWarning, train_step
from tests.hyper_parallel.autorecipe.tiny import assert_near, assert_near_gradients, rows, tiny
from tests.models import beside, mesh_of

GROUPED = {"num_key_value_heads": 2, "intermediate_size": 40}
EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 12,
    "intermediate_size": 40,
}
LATENT = {"num_key_value_heads": 6, "q_lora_rank": 20, "kv_lora_rank": 12, "qk_rope_head_dim": 4}
LATENT |= {"qk_nope_head_dim": 8, "v_head_dim": 10}
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "head_dim": 16}
LINEAR |= {
    "linear_value_head_dim": 6,
    "layer_types": ["linear_attention", "full_attention"],
    "mlp_only_layers": [0, 1],
}
BLOCKS = GROUPED | {"num_local_experts": 3, "intermediate_size_mlp": 40, "head_dim": 8}
RUNS = GROUPED | {"num_local_experts": 3, "num_experts_per_tok": 3, "kv_channels": 8}
TABLES = GROUPED | {"is_moe": True, "num_experts": 25, "num_experts_per_tok": 2}
BESIDE = GROUPED | {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 12,
}
BESIDE |= {"head_dim": 8, "global_head_dim": 8, "hidden_size_per_layer_input": 0}
HYBRID = GROUPED | {"layer_types": ["conv", "full_attention"]}
STRUCTURES = {
    "Conv1D, fused block by block": ("gpt2", {}),
    "fused head by head, parallel MLP": ("gpt_neox", {"intermediate_size": 41}),
    "fused group by group, ALiBi in the mask": (
        "falcon",
        {"new_decoder_architecture": True, "num_kv_heads": 2, "alibi": True},
    ),
    "fused with one key head": ("gpt_bigcode", {}),
    "ALiBi and the residual as arguments": ("bloom", {}),
    "an MLP without a module": ("opt", {"ffn_dim": 40, "word_embed_proj_dim": 48}),
    "norms across heads": ("olmo2", GROUPED),
    "norms across a shared key head": ("olmo2", GROUPED | {"num_key_value_heads": 3}),
    "a norm for each head": ("stablelm", GROUPED | {"qk_layernorm": True}),
    "latent attention, experts": ("glm4_moe_lite", LATENT | EXPERTS),
    "experts that take all tokens": ("llama4_text", BLOCKS),
    "a linear of all experts": ("jetmoe", RUNS | {"num_experts_per_tok": 2, "num_attention_heads": 4}),
    "attention that its first call replaces": ("big_bird", {"is_decoder": True, "intermediate_size": 40}),
    "linear attention": ("qwen3_next", GROUPED | LINEAR),
    "Mamba 2": ("mamba2", {"num_heads": 6, "head_dim": 16, "n_groups": 2, "state_size": 4, "chunk_size": 4}),
    "Mamba, which reads a part's weights": ("mamba", {"state_size": 4}),
}


def split_share(model):
    matrices = [each for each in model.parameters() if each.ndim > 1]
    split = [each for each in matrices if not each.placements[-1].is_replicate()]
    return sum(each.numel() for each in split) / sum(each.numel() for each in matrices)


def trains_and_generates_alike(model_type, fields, mesh, least_share=None, **options):
    model, reference = beside(tiny(model_type, **fields), mesh, **options)
    batch = rows()
    (expected := reference(**batch).loss).backward()
    assert_near(train_step(model, batch), expected.detach())
    assert_near_gradients(model, reference)
    del batch["labels"]
    settings = {
        "max_new_tokens": 3,
        "eos_token_id": None,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    found, expected = (torch.stack(each.generate(**batch, **settings).logits) for each in (model, reference))
    assert_near(found, expected)
    assert least_share is None or split_share(model) >= least_share


@pytest.mark.parametrize("structure", STRUCTURES)
def test_tp_splits_most_of_each_structure(ranks, structure):
    # tp=2 cuts through the middle one of three key heads, so both ranks hold the keys and values whole.
    least = 0.8 if "shared key" in structure else 0.9
    ranks(2).run(trains_and_generates_alike, *STRUCTURES[structure], "tp=2", least)


def on_another_axis(model_type, fields, mesh, options):
    trains_and_generates_alike(model_type, fields, mesh, **options)


@pytest.mark.parametrize(
    ("model_type", "fields", "mesh", "options"),
    [
        ("gpt2", {}, "pp=2", {}),  # with positions of its own, and the cache as a positional argument
        ("falcon", {"alibi": True}, "pp=2", {}),  # its layers return tuples
        ("llama4_text", BLOCKS, "fsdp=2", {"ep": 2}),
        ("olmo", GROUPED, "pp=2", {}),  # its final norm has no weights
        ("jetmoe", RUNS, "fsdp=2", {"ep": 2}),
        ("doge", TABLES, "fsdp=2", {"ep": 2}),
        ("gemma4_text", BESIDE, "fsdp=2", {"ep": 2}),
        ("gpt2", {}, "cp=2", {}),  # it reshapes its output
        ("stablelm", GROUPED, "cp=2", {}),  # its layers pass no keywords on
        ("lfm2", HYBRID, "cp=2", {}),  # with convolutions
        ("olmo2", GROUPED, "cp=2", {"cp_ring": True}),
        ("granite", GROUPED, "tp=2", {"sp": True}),
        ("glm4_moe_lite", LATENT | EXPERTS, "fsdp=2", {"ep": 2}),
    ],
)
def test_the_other_axes_are_inferred_too(ranks, model_type, fields, mesh, options):
    ranks(2).run(on_another_axis, model_type, fields, mesh, options)


@pytest.mark.parametrize(
    ("model_type", "fields", "mesh"), [("gpt2", {}, "pp=2,cp=2"), ("lfm2", HYBRID, "cp=2,tp=2")]
)
def test_axes_that_are_proved_apart_work_together(ranks, model_type, fields, mesh):
    ranks(4).run(trains_and_generates_alike, model_type, fields, mesh)


def two_routers_a_layer_cross_the_stages():
    model, reference = beside(tiny("jetmoe", **RUNS, output_router_logits=True), "pp=2")
    found, expected = (each(**rows()) for each in (model, reference))
    assert_near((found.loss, found.router_logits), (expected.loss, expected.router_logits))


def test_two_routers_a_layer_cross_the_stages(ranks):
    ranks(2).run(two_routers_a_layer_cross_the_stages)


def recomputes_alike(model_type, fields, mesh):
    model, reference = beside(tiny(model_type, **fields), mesh)
    for reentrant in (False, True):
        model.train().activation_checkpointing_enable({"use_reentrant": reentrant})
        for each in (model, reference):
            each(**rows()).loss.backward()
        assert_near_gradients(model, reference)


@pytest.mark.parametrize(
    ("model_type", "mesh"),
    [("doge", "tp=2"), ("stablelm", "cp=2")],  # a layer's own weights; a layer that passes no keywords on
)
def test_activation_checkpointing_recomputes_a_layer_as_it_ran(ranks, model_type, mesh):
    ranks(2).run(recomputes_alike, model_type, GROUPED, mesh)


def an_encoder_decoder_is_split(mesh):
    config = {"d_ff": 40, "d_kv": 8, "num_decoder_layers": 2, "decoder_start_token_id": 0}
    model, reference = beside(tiny("t5", "Seq2SeqLM", **config), mesh)
    batch = rows() | {"labels": rows(seed=1)["labels"][:, :7].contiguous()}
    prompts = {"input_ids": batch["input_ids"], "max_new_tokens": 3}
    assert model.generate(**prompts).equal(reference.generate(**prompts))
    (expected := reference(**batch).loss).backward()
    assert_near(train_step(model, batch), expected.detach())
    assert_near_gradients(model, reference)
    assert split_share(model) > 0.9


@pytest.mark.parametrize("mesh", ["tp=2", "fsdp=2"])
def test_an_encoder_decoder_is_split(ranks, mesh):
    ranks(2).run(an_encoder_decoder_is_split, mesh)


def a_bare_encoder_gives_all_its_outputs(mesh):
    reference = tiny("bert", None, intermediate_size=40)
    reference.set_attn_implementation("eager")
    model, reference = beside(reference, mesh)
    asked = {"output_hidden_states": True, "output_attentions": True}
    found, expected = (each(rows()["input_ids"], **asked) for each in (model, reference))
    assert_near((found.hidden_states, found.attentions), (expected.hidden_states, expected.attentions))


@pytest.mark.parametrize("mesh", ["tp=2", "fsdp=2"])
def test_a_bare_encoder_gives_all_its_outputs(ranks, mesh):
    ranks(2).run(a_bare_encoder_gives_all_its_outputs, mesh)


def dropout_differs_only_inside_the_heads():
    model, _ = beside(
        tiny("opt", ffn_dim=40, word_embed_proj_dim=48, dropout=0.3, attention_dropout=0.3), "tp=2"
    )
    model.set_attn_implementation("eager")
    torch.manual_seed(torch.distributed.get_rank())
    output = model.train()(rows()["input_ids"], output_attentions=True)
    dropped = output.attentions[0] == 0
    assert not dropped[:, :3].equal(dropped[:, 3:])
    return output.logits.detach()


def test_dropout_differs_only_inside_the_heads(ranks):
    assert torch.equal(*ranks(2).run(dropout_differs_only_inside_the_heads))


def files_hold_transformers_own_weights(folder):
    reference = tiny("gpt2")
    model = hyper_parallel.parallelize(copy.deepcopy(reference), mesh_of("tp=2"))
    hyper_parallel.save_pretrained(model, folder)
    exported = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(exported.state_dict(), reference.state_dict(), rtol=0, atol=0)
    for mesh in ("tp=2", "fsdp=2"):
        assert_near(
            hyper_parallel.from_pretrained(folder, mesh_of(mesh))(**rows()).loss, reference(**rows()).loss
        )


def test_files_hold_transformers_own_weights(ranks, tmp_path):
    ranks(2).run(files_hold_transformers_own_weights, tmp_path)


def real_gpt2_agrees():
    name = "openai-community/gpt2"
    with warnings.catch_warnings(action="error", category=UnsplitWarning):
        model = hyper_parallel.from_pretrained(name, mesh_of("tp=2"))
    reference = transformers.AutoModelForCausalLM.from_pretrained(name)
    ids = transformers.AutoTokenizer.from_pretrained(name)(
        "The capital of France is", return_tensors="pt"
    ).input_ids
    (expected := reference(ids, labels=ids).loss).backward()
    assert_near(train_step(model, {"input_ids": ids, "labels": ids}), expected.detach())
    found, wanted = (each.transformer.h[0].attn.c_attn.weight.grad for each in (model, reference))
    assert (found.full_tensor() - wanted).norm() < 1e-4 * wanted.norm()
    assert model.generate(ids, max_new_tokens=6).equal(reference.generate(ids, max_new_tokens=6))
    assert split_share(model) > 0.99


def test_real_gpt2_agrees_at_tp_2(ranks):
    ranks(2).run(real_gpt2_agrees)


def a_model_without_input_ids_is_split(model_type, auto, fields, inputs, labels):
    model, reference = beside(tiny(model_type, auto, **fields), "tp=2")
    batch = inputs | {"labels": labels}
    (expected := reference(**batch).loss).backward()
    assert_near(train_step(model, batch), expected.detach())
    assert_near_gradients(model, reference)
    assert split_share(model) > 0.8


SPEECH = {"decoder_layers": 1, "decoder_attention_heads": 6, "encoder_ffn_dim": 40, "decoder_ffn_dim": 40}
SPEECH |= {
    "num_mel_bins": 4,
    "max_source_positions": 6,
    "max_target_positions": 16,
    "decoder_start_token_id": 3,
}
WAVES = {"encoder_num_hidden_layers": 2, "encoder_num_attention_heads": 6, "intermediate_size": 400}
PICTURES = {"image_size": 4, "patch_size": 2, "intermediate_size": 40}


@pytest.mark.parametrize(
    ("model_type", "auto", "fields", "name", "shape", "labels"),
    [
        ("whisper", "SpeechSeq2Seq", SPEECH, "input_features", (2, 4, 12), [[5, 6, 7], [8, 9, -100]]),
        ("vit", "ImageClassification", PICTURES, "pixel_values", (2, 3, 4, 4), [0, 1]),
        ("moonshine", "SpeechSeq2Seq", WAVES, "input_values", (2, 1500), [[5, 6, 7], [8, 9, -100]]),
    ],
)
def test_a_model_without_input_ids_is_split(ranks, model_type, auto, fields, name, shape, labels):
    inputs = {name: torch.randn(shape, generator=torch.Generator().manual_seed(0))}
    ranks(2).run(a_model_without_input_ids_is_split, model_type, auto, fields, inputs, torch.tensor(labels))
