import copy

import pytest
import torch
import transformers
from torch import nn

from hyper_parallel import components
from hyper_parallel.distributed.checkpoint.weights import weights_of
from hyper_parallel.distributed.weights.weight_maps import note_replacement, require_a_weight_map
from tests.models import assert_close, small_model


def made_by(factory, module):
    return note_replacement(module, factory(module=module, module_fqn="part", context=None))


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_the_norm_finds_out_whether_its_source_adds_one(family):
    source, hidden = small_model(family).model.norm, torch.randn(3, 64, dtype=torch.float64)
    assert_close(made_by(components.rms_norm, source)(hidden), source(hidden))


@pytest.mark.parametrize(
    ("factory", "model_type", "part", "message"),
    [
        (components.fused_qkv_attention, "olmo", "self_attn", "clip_qkv"),
        (components.fused_qkv_attention, "gpt_oss", "self_attn", "sinks"),
        (components.fused_qkv_attention, "olmo2", "self_attn", "spans several heads"),
        (components.fused_qkv_attention, "cohere2", "self_attn", "something else"),
        (components.fused_gate_up_mlp, "starcoder2", "mlp", "c_fc"),
        (components.batched_experts, "gpt_oss", "mlp.experts", "bias"),
    ],
)
def test_a_source_that_does_more_than_the_component_is_refused(factory, model_type, part, message):
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model_type))
    with pytest.raises(ValueError, match=message):
        made_by(factory, model.layers[3].get_submodule(part))


def test_a_layer_norm_is_no_rms_norm():
    with pytest.raises(ValueError, match="something else than RMSNorm"):
        made_by(components.rms_norm, nn.LayerNorm(8, bias=False))


class ListedExperts(nn.ModuleList):
    def forward(self, tokens, choices, weights):
        outputs = torch.stack([expert(tokens) for expert in self], 1)
        return (outputs[torch.arange(len(tokens))[:, None], choices] * weights[..., None]).sum(1)


def test_listed_experts_are_batched_and_map_back():
    first, second = (layer.mlp for layer in small_model().model.layers)
    source = ListedExperts([first, second, copy.deepcopy(first)])
    batched = made_by(components.batched_experts, source)
    call = (
        torch.randn(4, 64).double(),
        torch.tensor([[0, 1], [1, 0], [1, 0], [0, 1]]),
        torch.rand(4, 2).double(),
    )
    assert_close(batched(*call), source(*call))
    require_a_weight_map(batched)
    weights = weights_of(batched)
    stored = {
        key: part.values for name, each in weights.tensors.items() for key, part in weights.parts(name, each)
    }
    torch.testing.assert_close(stored, dict(source.state_dict()), rtol=0, atol=0)


def test_a_new_weight_under_the_old_name_must_hold_the_old_values():
    source = small_model().model.norm
    require_a_weight_map(note_replacement(source, copy.deepcopy(source)))
    (shifted := copy.deepcopy(source)).weight.data -= 1
    with pytest.raises(NotImplementedError, match="weight_map"):
        require_a_weight_map(note_replacement(source, shifted))
