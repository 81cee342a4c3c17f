"""The proof passes what is right and fails what is wrong, with no ranks and no side effects."""

import copy
import random

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from transformers.models.olmo2.modeling_olmo2 import Olmo2Attention, Olmo2MLP

from hyper_parallel import parallelize
from hyper_parallel.autorecipe.inference import infer_recipe
from hyper_parallel.autorecipe.losses import find_loss
from hyper_parallel.autorecipe.proof import Prover
from hyper_parallel.autorecipe.simulated_ranks import on_simulated_ranks
from hyper_parallel.autorecipe.small_copy import Unproved, small_copy
from hyper_parallel.autorecipe.structure import Structure
from hyper_parallel.distributed.common.options import Options
from hyper_parallel.recipes.schema import Recipe
from tests.hyper_parallel.autorecipe.tiny import SIZES, tiny
from tests.models import mesh_of

TP = {"tp": 2}
OLMO = SIZES | {"num_key_value_heads": 2, "intermediate_size": 40, "eos_token_id": 2}


def entries(inferred):
    return {entry.match: entry for entry in inferred.recipe.plan_overrides}


@pytest.mark.parametrize(
    ("model_type", "fields", "mistake", "finding"),
    [
        ("gpt2", {}, {"rows": {"c_attn": [["query", 1]]}}, "the output is off"),
        ("gpt2", {}, {"sizes": {}}, "Error"),
        (
            "gpt_neox",
            {"intermediate_size": 40},
            {"rows": {"query_key_value": [["query", 1]] * 3}},
            "the output is off",
        ),
        ("olmo2", OLMO, {"across": []}, "the output is off"),
        ("persimmon", {"intermediate_size": 40}, {"shared": []}, "the gradient of .*_layernorm"),
    ],
)
def test_a_planted_mistake_fails_where_the_inferred_split_passes(model_type, fields, mistake, finding):
    model = tiny(model_type, **fields)
    right, small = infer_recipe(model, TP).recipe, small_copy(Structure(model), 2)
    prover = Prover(small, find_loss(small)[1])
    prover.prove(right, "tp", 2, Options())
    wrong = right.model_dump(exclude_unset=True)
    next(entry for entry in wrong["plan_overrides"] if "heads" in entry).update(mistake)
    with pytest.raises(Unproved, match=finding):
        prover.prove(Recipe.model_validate(wrong), "tp", 2, Options())


class CountsCachedHeads(Olmo2Attention):
    """Splits rightly, except in a step that reads the cache."""

    def forward(self, hidden_states, *args, cache=None, **kwargs):
        output, weights = super().forward(hidden_states, *args, cache=cache, **kwargs)
        is_a_step = cache is not None and hidden_states.shape[1] == 1
        return output + (cache.layers[self.layer_idx].keys.shape[1] if is_a_step else 0), weights


class GatedByItsInput(Olmo2MLP):
    """The gate bypasses the linears, so a split leaves its gradient unsummed."""

    def forward(self, hidden):
        return (
            self.down_proj(self.gate_proj(hidden) * self.up_proj(hidden) * hidden[..., :1].sigmoid())
            + self.shift
        )

    def __init__(self, config):
        super().__init__(config)
        self.shift = nn.Parameter(torch.zeros(config.hidden_size))


class MixesTokens(Olmo2MLP):
    def forward(self, hidden):
        return super().forward(hidden.cumsum(1))


def with_a_last_layer(name, make):
    class Custom(transformers.Olmo2ForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            setattr(self.model.layers[-1], name, make(config))

    return Custom(transformers.Olmo2Config(**OLMO | {"num_hidden_layers": 3}))


@pytest.mark.parametrize(
    ("name", "make", "linear", "finding"),
    [
        ("self_attn", lambda config: CountsCachedHeads(config, 2), "q_proj", "the logits in generation"),
        ("mlp", GatedByItsInput, "up_proj", "the gradient of"),
    ],
)
def test_custom_code_that_a_split_would_break_is_split_by_columns(name, make, linear, finding):
    inferred = infer_recipe(with_a_last_layer(name, make), TP)
    assert entries(inferred)[f"model.layers.*.{name}.{linear}"].style == "columns"
    assert any(finding in note.why and name in note.part for note in inferred.notes)


def test_cp_is_refused_where_an_mlp_mixes_tokens():
    with pytest.raises(NotImplementedError, match=r"cp can't be proved for it: the output is off"):
        infer_recipe(with_a_last_layer("mlp", MixesTokens), {"cp": 2})
    assert infer_recipe(with_a_last_layer("mlp", Olmo2MLP), {"cp": 2}).notes == ()


def test_a_module_that_the_user_replaced_stays_whole():
    model = tiny("gpt2")
    model.transformer.h[1].mlp.c_fc = nn.Sequential(model.transformer.h[1].mlp.c_fc, nn.Softmax(-1))
    inferred = infer_recipe(model, TP)
    assert "transformer.h.0.mlp" in entries(inferred)
    assert not any("h.1.mlp.c_fc" in match or match.endswith("*.mlp") for match in entries(inferred))
    (note,) = (note for note in inferred.notes if note.extra_bytes)
    assert (note.extra_bytes, "not as the model's class builds it" in note.why) == (48 * 192 * 4 // 2, True)


def test_a_large_model_is_proved_with_its_own_heads_and_all_kinds_of_layer():
    config = transformers.Olmo3Config(num_key_value_heads=8)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    small = small_copy(Structure(model), 3).model.config
    assert (small.num_attention_heads, small.num_key_value_heads) == (32, 8)
    assert set(small.layer_types) == set(config.layer_types)
    assert (small.num_hidden_layers, small.vocab_size % 3) == (4, config.vocab_size % 3)
    assert entries(infer_recipe(model, {"tp": 3}))["model.layers.*.self_attn"].heads == (32, 8)


class SlightlyMixesTokens(Olmo2MLP):
    def forward(self, hidden):
        return super().forward(hidden + 0.01 * hidden.cumsum(1))


def test_float64_tells_a_deep_copys_rounding_from_a_small_fault():
    with pytest.raises(NotImplementedError, match=r"is off by 0\.0"):
        infer_recipe(with_a_last_layer("mlp", SlightlyMixesTokens), {"cp": 2})
    with torch.device("meta"):  # its small copy has 30 layers, whose attention isn't scaled
        model = transformers.AutoModelForCausalLM.from_config(transformers.Gemma4TextConfig())
    assert not any("is off" in note.why for note in infer_recipe(model, {"tp": 8}).notes)


class LateNorm(Olmo2MLP):
    """Its layers are built alike, and only the later ones take a norm over all units."""

    layer_idx = 0

    def forward(self, hidden):
        units = self.gate_proj(hidden) * self.up_proj(hidden)
        return self.down_proj(
            units / units.detach().norm(dim=-1, keepdim=True) if self.layer_idx > 2 else units
        )


class PenalisedInTraining(Olmo2MLP):
    def forward(self, hidden):
        units = self.gate_proj(hidden) * self.up_proj(hidden)
        penalty = units.square().mean() if self.training else torch.zeros(())
        return self.down_proj(units) + penalty - penalty.detach()


class ShiftedBeyondALength(Olmo2MLP):
    def forward(self, hidden):
        return super().forward(hidden + (torch.arange(hidden.shape[1]) >= self.config.reach)[:, None])


def with_each_mlp(kind, module=__name__):
    class Custom(transformers.Olmo2ForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            for index, layer in enumerate(self.model.layers):
                layer.mlp = kind(config)
                layer.mlp.layer_idx = index

    Custom.__module__ = module
    return Custom(transformers.Olmo2Config(**OLMO | {"num_hidden_layers": 5}, reach=512))


@pytest.mark.parametrize(
    ("kind", "module", "style"),
    [
        (Olmo2MLP, __name__, "mlp"),
        (LateNorm, __name__, "columns"),
        (LateNorm, Olmo2MLP.__module__, "columns"),  # whose copy has only the layers that differ
        (PenalisedInTraining, __name__, "columns"),
    ],
)
def test_the_proof_reaches_later_layers_and_training_mode(kind, module, style):
    found = entries(infer_recipe(with_each_mlp(kind, module), TP))
    assert {entry.style for match, entry in found.items() if ".mlp" in match} == {style}


def test_custom_code_is_proved_beyond_a_length_of_any_name():
    with pytest.raises(NotImplementedError, match="the output is off"):
        infer_recipe(with_each_mlp(ShiftedBeyondALength), {"cp": 2})


@pytest.mark.parametrize("axis", ["dp", "tp"])
def test_a_model_that_writes_to_its_weights_is_refused(axis):
    with pytest.raises(NotImplementedError, match=r"changes rwkv\S+ in place"):
        infer_recipe(tiny("rwkv"), {axis: 2})
    assert infer_recipe(tiny("rwkv", rescale_every=0), {axis: 2}).recipe.fsdp_units


def test_positions_may_begin_at_the_padding_id():
    model = tiny("roberta", is_decoder=True, intermediate_size=40, pad_token_id=90)
    assert infer_recipe(model, TP).recipe.loss != "other"


def test_inference_changes_neither_the_model_nor_the_callers_state():
    model = tiny("gpt2", n_inner=56).train()
    before, states = copy.deepcopy(model.state_dict()), (torch.get_rng_state(), random.getstate())
    with torch.inference_mode(), torch.autocast("cpu"):
        assert infer_recipe(model, TP | {"fsdp": 2}).notes == ()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (torch.get_rng_state().equal(states[0]), random.getstate()) == (True, states[1])
    assert model.training
    assert not dist.is_initialized()


def test_simulated_ranks_raise_where_real_ones_would_hang():
    def only_the_first_reduces():
        if dist.get_rank() == 0:
            dist.all_reduce(torch.ones(1))

    def the_last_raises():
        assert dist.get_rank() < 2, "planted"
        dist.barrier()

    with pytest.raises(RuntimeError, match="wait for each other"):
        on_simulated_ranks(2, only_the_first_reduces)
    with pytest.raises(AssertionError, match="planted"):
        on_simulated_ranks(3, the_last_raises)


def all_ranks_get_the_refusal():
    mesh = mesh_of("cp=2")
    with pytest.raises(NotImplementedError, match="cp can't be proved"):
        parallelize(with_a_last_layer("mlp", MixesTokens), mesh)
    dist.all_reduce(total := torch.ones(1), group=mesh.get_group())  # the real groups are back
    assert total == 2


def test_all_ranks_get_the_refusal(ranks):
    ranks(2).run(all_ranks_get_the_refusal)
