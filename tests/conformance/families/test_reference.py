import pytest

from conformance.families.catalogue import FAMILIES
from conformance.families.reference import reference_config
from conformance.families.subject import Subject, as_fields


def configured(family, overrides):
    return reference_config(Subject(FAMILIES[family], overrides=as_fields(overrides)))


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("qwen3", {"rope_parameters.rope_thetta": 9.0}, "'rope_thetta'; did you mean rope_theta"),
        ("qwen3", {"rope_parameters": {"rope_type": "linear", "factr": 2.0}}, "reads a key 'factr'"),
        ("qwen2_5_vl", {"text_config.rope_parameters.mrope_sections": [1]}, "did you mean mrope_section"),
        ("qwen2_5_vl", {"vision_config": {"dept": 1}}, "has no field 'dept'"),
    ],
)
def test_a_misspelt_key_inside_a_value_is_an_error(family, overrides, message):
    with pytest.raises(ValueError, match=message):
        configured(family, overrides)


def test_a_mapping_may_gain_keys_that_the_model_reads():
    scaled = {"rope_parameters.rope_type": "yarn", "rope_parameters.factor": 2.0, "id2label": {"7": "seven"}}
    assert configured("qwen3", scaled).rope_parameters["factor"] == 2.0
