"""A decoder whose images reach it by cross-attention, and whose cache holds their keys too."""

import pytest
import torch
import transformers

from hyper_parallel import GenerationConfig, generate
from hyper_parallel.infer import prefill

IDS = torch.arange(2, 22).view(2, 10)
PREFIX = 6
# The first tokens attend to one image, and the others to the second.
MASK = torch.eye(2).long()[(torch.arange(10) > 3).long()][None, :, :, None].repeat(2, 1, 1, 4)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3}
    tower = {"num_global_layers": 1, "attention_heads": 2, "image_size": 4, "patch_size": 2}
    tower |= {"intermediate_layers_indices": [0], "vision_output_dim": 32}
    text = {"vocab_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    text |= {"cross_attention_layers": [1], "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    config = transformers.MllamaConfig(vision_config=sizes | tower, text_config=sizes | text)
    model = transformers.MllamaForConditionalGeneration(config).eval()
    for weight in model.parameters():  # its gates start shut
        torch.nn.init.normal_(weight)
    return model


@pytest.fixture(scope="module")
def images():
    return {
        "pixel_values": torch.randn(2, 2, 4, 3, 4, 4, generator=torch.Generator().manual_seed(0)),
        "aspect_ratio_ids": torch.full((2, 2), 6),
        "aspect_ratio_mask": torch.ones(2, 2, 4).long(),
    }


def new_tokens(model, ids, prefix=None, **inputs):
    config = GenerationConfig(
        max_new_tokens=6, eos_token_id=None, pad_token_id=None, prefix_past_key_values=prefix
    )
    return generate(model, ids, config, **inputs)[:, ids.shape[1] :]


def test_it_generates_as_transformers_does_also_after_a_prefix(model, images):
    def plain(mask):
        return model.generate(IDS, max_new_tokens=6, cross_attention_mask=mask, **images)[:, IDS.shape[1] :]

    assert new_tokens(model, IDS, cross_attention_mask=MASK, **images).equal(plain(MASK))
    prefix = prefill(model, IDS[:, :PREFIX], cross_attention_mask=MASK[:, :PREFIX], **images)
    assert new_tokens(model, IDS[:, PREFIX:], prefix).equal(plain(MASK))

    back_to_the_first = MASK[:, PREFIX:].flip(2)
    expected = plain(torch.cat([MASK[:, :PREFIX], back_to_the_first], 1))
    assert not expected.equal(plain(MASK))
    assert new_tokens(model, IDS[:, PREFIX:], prefix, cross_attention_mask=back_to_the_first).equal(expected)


def test_what_a_prefix_cannot_continue_is_refused(model, images):
    front, rest, inputs = (
        IDS[:, :PREFIX],
        IDS[:, PREFIX:],
        images | {"cross_attention_mask": MASK[:, :PREFIX]},
    )
    with pytest.raises(ValueError, match="pixel_values can't follow a prefix"):
        new_tokens(model, rest, prefill(model, front), **images)
    with pytest.raises(ValueError, match="the prefix was computed without one"):
        new_tokens(model, rest, prefill(model, front), cross_attention_mask=MASK[:, PREFIX:])
    with pytest.raises(ValueError, match=r"after this prefix need \(2, 4, 2, 4\)"):
        new_tokens(model, rest, prefill(model, front, **inputs), cross_attention_mask=MASK)
    with pytest.raises(ValueError, match="doesn't say which tokens attend to them"):
        new_tokens(model, rest, model(front, use_cache=True, **inputs).cache)
