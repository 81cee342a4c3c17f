"""What the judge's default plan leaves out of linear, sparse and latent attention, sinks and soft-capping."""

from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

from conformance.families.weights import randomise
from hyper_parallel import GenerationConfig, generate, models, parallelize
from hyper_parallel.cli.main import main
from hyper_parallel.codegen.files import import_generated
from tests.hyper_parallel.distributed.context_parallel.test_context_parallel import saved_bytes
from tests.models import assert_close, beside, labelled, mesh_of, small_model

RECIPES = Path(models.__file__).parent
N_GRAMS = {"text_config.ple_layer_ids": [1], "text_config.eos_token_id": 2}
TWO_HEADS = {"text_config.linear_num_key_heads": 1, "text_config.linear_num_value_heads": 2}


def assert_trains_alike(model, reference, *batches):
    for batch in batches:
        losses = [each(**batch, use_cache=False).loss for each in (model, reference)]
        assert_close(*losses)
        for loss in losses:
            loss.backward()
    # By norms, since transformers runs the recurrence and the norms in float32 whatever the model's dtype.
    for name, weight in model.named_parameters():
        if (expected := reference.get_parameter(name).grad) is None:
            assert weight.grad is None, name
        else:
            assert (weight.grad.full_tensor() - expected).norm() <= 1e-5 * expected.norm(), name


def train_and_generate(family, fields, mesh, options):
    model, reference = beside(small_model(family, **fields).train(), mesh, **options)
    model.activation_checkpointing_enable()
    ids = torch.arange(3, 26)[None]
    fewer_tokens_than_ranks = {"input_ids": ids[:, :2], "labels": ids[:, :2]}
    assert_trains_alike(model, reference, labelled("left-padded"), fewer_tokens_than_ranks)
    settings = {"max_new_tokens": 3, "eos_token_id": None, "pad_token_id": None}
    found = generate(model.eval(), ids, GenerationConfig(**settings, context_parallel_cache=True))
    assert found.equal(generate(reference.eval(), ids, GenerationConfig(**settings)))


@pytest.mark.parametrize(
    ("size", "family", "fields", "mesh", "options"),
    [
        (4, "qwen4_moe", N_GRAMS, "cp=2,tp=2", {"sp": True}),
        (4, "qwen4_moe", N_GRAMS, "pp=2,cp=2", {}),
        (4, "qwen3_5", TWO_HEADS, "cp=4", {}),
        (4, "qwen3_5", TWO_HEADS, "cp=2,tp=2", {}),
        (4, "gpt_oss", {}, "cp=2,tp=2", {}),
        (4, "deepseek_v3", {}, "cp=2,tp=2", {"sp": True}),
    ],
    ids=str,
)
def test_two_axes_and_idle_ranks_give_the_references_results(ranks, size, family, fields, mesh, options):
    ranks(size).run(train_and_generate, family, fields, mesh, options)


def packed_documents():
    """transformers' linear attention takes documents only with a GPU kernel, so this model has none."""
    fields = {"text_config.layer_types": ["indexed_attention"] * 2}
    model, reference = beside(small_model("qwen4", **fields).train(), "cp=4")
    ids, edges = torch.arange(3, 50)[None], torch.tensor([0, 9, 10, 24, 47]).int()
    assert_trains_alike(
        model, reference, {"input_ids": ids, "labels": ids, "cu_seq_lens_q": edges, "cu_seq_lens_k": edges}
    )


def test_an_indexer_picks_no_key_of_a_document_on_an_earlier_rank(ranks):
    ranks(4).run(packed_documents)


def share_of_activations(family, fields):
    model, reference = beside(small_model(family, **fields).train(), "cp=4")
    ids = torch.arange(512)[None] % 96
    call = {"input_ids": ids, "labels": ids, "use_cache": False}
    return saved_bytes(model, call) / saved_bytes(reference, call)


@pytest.mark.parametrize(("family", "fields"), [("qwen3_5", {}), ("qwen4_moe", N_GRAMS)], ids=str)
def test_a_rank_keeps_a_quarter_of_the_activations(ranks, family, fields):
    assert max(ranks(4).run(share_of_activations, family, fields)) < 1.2 / 4


def soft_capped():
    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "query_pre_attn_scalar": 8}
    config = transformers.Gemma2Config(
        **sizes, **heads, attn_logit_softcapping=0.5, sliding_window=5, initializer_range=0.2
    )
    torch.manual_seed(0)
    reference = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").double()
    model, _ = beside(reference, "cp=2", recipe=RECIPES / "llama/recipe.yaml")
    assert_trains_alike(model, reference, labelled("unmasked"))


def test_scores_are_soft_capped(ranks):
    ranks(2).run(soft_capped)


NEXT_RECIPE = """
plan_overrides:
  - match: "*.linear_attn"
    style: heads
    query_heads: num_v_heads
    key_heads: num_k_heads
    by_query: [value_dim, dt_bias, A_log]
    by_key: [key_dim, in_proj_qkvz, in_proj_ba]
    fused: {conv1d: [key_dim, key_dim, value_dim]}
    output: out_proj
    shared: [norm]
  - {match: "*.self_attn", style: attention, gated: true, shared: [q_norm, k_norm]}
  - {match: "*.mlp", style: mlp}
"""


def qwen3_next():
    fields = small_model("qwen3_5").config.get_text_config().to_dict()
    fields = {name: value for name, value in fields.items() if name not in ("model_type", "rope_parameters")}
    config = transformers.Qwen3NextConfig(**fields, mlp_only_layers=[0, 1])
    randomise(model := transformers.Qwen3NextForCausalLM(config), 0)
    return model.double()


def generated_linear_attention(folder):
    model = import_generated(folder).parallelize(qwen3_next(), mesh_of("cp=2,tp=2"))
    assert model.model.layers[0].linear_attn.enters_tp
    assert_trains_alike(model, qwen3_next(), labelled("left-padded"))


def test_another_familys_linear_attention_runs_from_a_generated_file(ranks, tmp_path):
    qwen3_next().config.save_pretrained(tmp_path / "model")
    (tmp_path / "recipe.yaml").write_text(NEXT_RECIPE)
    arguments = [tmp_path / "model", "--recipe", tmp_path / "recipe.yaml", "--output", tmp_path / "out"]
    assert main(["codegen", "generate", *map(str, arguments)]) == 0
    ranks(4).run(generated_linear_attention, tmp_path / "out")


def with_a_further_part(owner, part, reason):
    model = small_model("qwen3_5")
    model.get_submodule(owner).add_module("further", part)
    with pytest.raises(NotImplementedError, match=reason):
        parallelize(model, mesh_of("cp=2"))


@pytest.mark.parametrize(
    ("owner", "part", "reason"),
    [
        ("model.layers.0", nn.Conv1d(4, 4, 2), "further no attention"),
        ("model.layers.0.linear_attn", nn.Linear(4, 4), "further.weight belongs to no head"),
        ("model.layers.1.self_attn", nn.Conv1d(4, 4, 2), "further reads other tokens"),
        ("model", nn.Linear(4, 4), "more than an embedding and a norm"),
    ],
    ids=["layer", "linear attention", "attention", "decoder"],
)
def test_an_unknown_part_that_may_mix_tokens_is_refused(ranks, owner, part, reason):
    ranks(2).run(with_a_further_part, owner, part, reason)
