"""Types of the other heads whose first small configs don't work."""

import importlib.util
import json

import pytest
import torch

from conformance.families.discovery import discover_family, family
from conformance.families.reference import build_reference
from conformance.families.weights import cast_weights
from conformance.findings import Skip
from conformance.reference.reach import unreached_weights


def base_of(name):
    with family.without_side_effects():
        return family._base(name, None)[0]


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("cohere2_vision", "alignment_intermediate_size", 64),  # a width that no rule names
        ("encoder-decoder", "decoder.add_cross_attention", True),  # what a config gives its part
        ("bit", "num_groups", 2),
        ("mpnet", "relative_attention_num_buckets", None),  # the model's code has the default in it
        ("hiera", "image_size", [32, 32]),
    ],
)
def test_a_repaired_config_gives_a_model_that_the_batches_reach(name, field, value):
    subject = base_of(name)
    assert json.loads(dict(subject.family.fields).get(field, "null")) == value
    assert not [each for each in unreached_weights(subject) if "pooler" not in each and "head" not in each]


def test_a_model_with_a_weight_norm_is_copied_and_runs_in_a_narrower_dtype():
    subject = base_of("speecht5")
    narrow, wide = cast_weights(build_reference(subject), torch.float32), build_reference(subject)
    sound, ids = torch.randn(1, 2000), torch.tensor([[9, 4, 5]])
    found = narrow(input_values=sound, decoder_input_ids=ids).logits
    expected = wide(input_values=sound.double(), decoder_input_ids=ids).logits
    torch.testing.assert_close(found, expected.float(), rtol=1e-3, atol=1e-3)


def test_a_type_that_always_needs_images_is_skipped_for_that():
    with pytest.raises(Skip, match="blip can't be judged: each call needs pixel_values"):
        discover_family("blip")


@pytest.mark.skipif(bool(importlib.util.find_spec("natten")), reason="needs natten to be absent")
def test_a_type_that_needs_a_missing_package_is_skipped_for_that():
    with pytest.raises(Skip, match=r"dinat needs a package that is not installed: .*natten"):
        discover_family("dinat")
