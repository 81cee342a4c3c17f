import functools
import json
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from conformance.families.catalogue import FAMILIES
from conformance.families.reference import build_reference
from conformance.families.subject import Subject
from hyper_parallel import build_mesh, parallelize
from tests.models import assert_close, small_batch, small_model


@functools.cache
def mesh():
    return build_mesh(f"tp={dist.get_world_size()}")


def validate_every_variant(family):
    for variant in FAMILIES[family].variants:
        model = parallelize(build_reference(Subject(FAMILIES[family], variant)), mesh(), validate=True)
        assert all(isinstance(parameter, DTensor) for parameter in model.parameters())


@pytest.mark.parametrize(("family", "size"), [("qwen2", 2), ("qwen3", 4), ("llama", 3)])
def test_the_dense_recipes_validate_in_every_variant(ranks, family, size):
    ranks(size).run(validate_every_variant, family)


def validation_changes_nothing():
    inputs, state = small_batch("right-padded"), torch.get_rng_state()
    reference, model = small_model(), small_model().train()
    model.set_attn_implementation("eager")
    torch.set_rng_state(state)
    with torch.no_grad():
        parallelize(model, mesh(), validate=True)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(module.training for module in model.modules())
    real = inputs["attention_mask"].bool()
    assert_close(model(**inputs).logits[real], reference(**inputs).logits[real])


def test_a_validated_model_is_the_same_model(ranks):
    ranks(2).run(validation_changes_nothing)


class Gated(nn.Module):
    """An MLP with one more step, before the sum or after it."""

    def __init__(self, mlp, before=None, after=None, part=None, in_training=False, scaled=False, zero=False):
        super().__init__()
        self.in_training, self.scaled, self.training = in_training, scaled, False
        mlp.down_proj.weight.data *= not zero
        self.gate_proj, self.up_proj, self.down_proj = mlp.gate_proj, mlp.up_proj, mlp.down_proj
        self.before, self.after, self.part = before, after, part

    def forward(self, x):
        hidden = self.gate_proj(x) * self.up_proj(x)
        hidden = hidden.softmax(-1) if self.in_training and self.training else hidden
        output = self.down_proj(self.before(hidden) if self.before else hidden)
        output = output / hidden.shape[-1] if self.scaled else output
        output = output if self.part is None else self.part(output)
        return self.after(output, x) if self.after else output


CHANGES = {
    "none": {},
    "softmax over the units": {"before": lambda hidden: hidden.softmax(-1)},
    "scaled by the width": {"before": lambda hidden: hidden / hidden.shape[-1]},
    "fixed width": {"before": lambda hidden: hidden.view(2, 3, 80)},
    "residual inside": {"after": lambda output, x: output + x},
    "norm after the sum": {"part": nn.LayerNorm(64, dtype=torch.float64)},
    "scaled after the sum": {"scaled": True},
    "in training only": {"in_training": True},
    "behind zeros": {"before": lambda hidden: hidden / hidden.shape[-1], "zero": True},
    "no rule": {"before": torch.sinh},
}


def error_for(recipe, change):
    model = small_model(head_dim=8)
    if CHANGES[change]:
        model.model.layers[1].mlp = Gated(model.model.layers[1].mlp, **CHANGES[change])
    expected = model(**small_batch("unmasked")).logits if change != "fixed width" else None
    with pytest.raises((ValueError, NotImplementedError)) as caught:
        parallelize(model, mesh(), recipe, validate=True)
    assert not any(isinstance(parameter, DTensor) for parameter in model.parameters())
    assert expected is None or torch.equal(model(**small_batch("unmasked")).logits, expected)
    return f"{caught.type.__name__}: {caught.value}"


MLP = {"match": "*.1.mlp", "style": "mlp"}
ATTENTION = {"match": "*self_attn", "style": "attention", "shared": ["q_norm", "k_norm"]}


@pytest.mark.parametrize(
    ("override", "change", "message"),
    [
        (
            MLP | {"inputs": ["gate_proj"], "shared": ["up_proj"]},
            "none",
            r"ValueError: .*layers.1.mlp fails validation: mul: dimension 2 of input is split over 'tp'",
        ),
        (
            ATTENTION | {"query": "o_proj", "output": "q_proj"},
            "none",
            "layers.0.self_attn.q_proj fails validation: linear: .* weight is split over 'tp'",
        ),
        (MLP, "softmax over the units", "layers.1.mlp fails validation: softmax: dimension 2 of input"),
        (MLP, "scaled by the width", "layers.1.mlp fails validation: .*reads a size that is split"),
        (
            MLP,
            "fixed width",
            "layers.1.mlp fails validation: on a rank's local tensors, it raises RuntimeError",
        ),
        (MLP, "scaled after the sum", "reads a size that is split"),
        (MLP, "behind zeros", "reads a size that is split"),
        (MLP, "in training only", "layers.1.mlp fails validation: softmax"),
        (MLP, "residual inside", "layers.1.mlp fails validation: its input 1 is used after"),
        (MLP | {"shared": ["part"]}, "norm after the sum", "mlp.part.weight is used after"),
        (
            MLP,
            "no rule",
            "NotImplementedError: model.layers.1.mlp can't be validated: sinh has no layout rule",
        ),
    ],
)
def test_a_wrong_recipe_fails_with_the_module_and_the_op(ranks, tmp_path, override, change, message):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(json.dumps({"plan_overrides": [override]}))
    first, second = ranks(2).run(error_for, recipe, change)
    assert first == second
    assert re.search(message, first), first


def an_idle_rank_raises_with_the_others():
    model = small_model(num_attention_heads=1, num_key_value_heads=1)
    model.model.layers[0].self_attn.q_norm.register_forward_hook(lambda module, args, heads: heads.softmax(2))
    with pytest.raises(ValueError, match=r"self_attn\.q_norm fails validation: softmax"):
        parallelize(model, mesh(), validate=True)


def test_a_rank_with_no_head_hears_of_the_failure(ranks):
    ranks(2).run(an_idle_rank_raises_with_the_others)


def error_for_a_second_output(recipe):
    model = small_model()
    mlp = model.model.layers[1].mlp = Gated(
        model.model.layers[1].mlp, after=lambda output, x: (output, x * 2)
    )
    model.model.layers[1].forward = lambda hidden, **_: sum(mlp(hidden))
    with pytest.raises(ValueError, match="its input 1 is used after") as caught:
        parallelize(model, mesh(), recipe, validate=True)
    return str(caught.value)


def test_every_output_of_a_block_is_validated(ranks, tmp_path):
    (tmp_path / "recipe.yaml").write_text(json.dumps({"plan_overrides": [MLP]}))
    assert all(
        "layers.1.mlp" in error for error in ranks(2).run(error_for_a_second_output, tmp_path / "recipe.yaml")
    )
