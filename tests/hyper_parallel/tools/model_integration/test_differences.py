import dataclasses
import json

import pytest
import torch
from torch import nn

from conformance.families.catalogue import FAMILIES
from conformance.families.reference import build_reference
from conformance.families.subject import Subject
from hyper_parallel.tools.model_integration.structure_inventory import (
    DifferenceCategory,
    build_model_inventory,
    diff_inventories,
)


def differences_after(change, family="qwen3", classifier=None):
    model = build_reference(Subject(FAMILIES[family]))
    before = build_model_inventory(model)
    change(model)
    return diff_inventories(before, build_model_inventory(model), classifier)


def categories(differences):
    return {difference.path: difference.category.name for difference in differences}


def drop_norm(model):
    model.model.norm = nn.Identity().eval()


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda model: None, {}),
        (lambda model: model.config.update({"_name_or_path": "/elsewhere"}), {}),
        (lambda model: model.lm_head.train(), {"modules.lm_head": "GENERIC_HF"}),
        (lambda model: model.lm_head.half(), {"parameters.lm_head.weight": "MODEL_ADAPTER"}),
        (lambda model: model.lm_head.to("meta"), {"parameters.lm_head.weight": "FRAMEWORK_GAP"}),
        (lambda model: model.register_buffer("new", torch.ones(1)), {"buffers.new": "MODEL_ADAPTER"}),
        (
            lambda model: model.register_buffer("new", torch.ones(1).to("meta")),
            {"buffers.new": "FRAMEWORK_GAP"},
        ),
        (lambda model: model.config.update({"rms_norm_eps": 0.5}), {"config.rms_norm_eps": "CUSTOM_MODEL"}),
        (lambda model: model.config.update({"quantile": 0.5}), {"config.quantile": "CUSTOM_MODEL"}),
        (lambda model: model.config.update({"use_cache": False}), {"config.use_cache": "OUT_OF_SCOPE"}),
        (
            lambda model: model.config.update({"quantization_config": {"bits": 4}}),
            {"config.quantization_config": "OUT_OF_SCOPE"},
        ),
        (
            drop_norm,
            {"modules.model.norm": "COMPONENT_REPLACEMENT", "parameters.model.norm.weight": "MODEL_ADAPTER"},
        ),
    ],
)
def test_default_categories(change, expected):
    assert categories(differences_after(change)) == expected


@pytest.mark.parametrize(
    ("fields", "category"),
    [({"use_cache": False}, "OUT_OF_SCOPE"), ({"use_cache": False, "rms_norm_eps": 0.5}, "CUSTOM_MODEL")],
)
def test_a_nested_config_is_judged_by_what_changed_in_it(fields, category):
    differences = differences_after(lambda model: model.config.text_config.update(fields), "qwen2_5_vl")
    assert categories(differences) == {"config.text_config": category}


def test_a_reference_on_the_meta_device_differs_only_in_device():
    meta, real = (build_model_inventory(nn.Linear(1, 1, False, device)) for device in ("meta", "cpu"))
    assert categories(diff_inventories(meta, real)) == {"parameters.weight": "GENERIC_HF"}


def test_checkpoints_differ_by_tensor_names_and_not_by_files():
    reference, candidate = (
        build_model_inventory(
            nn.Identity(), checkpoint={"keys": keys, "weight_map": dict.fromkeys(keys, file)}
        )
        for keys, file in [(["a", "b"], "one"), (["b", "c"], "other")]
    )
    assert [
        (d.path, d.reference, d.candidate, d.category) for d in diff_inventories(reference, candidate)
    ] == [
        ("checkpoint.a", True, None, DifferenceCategory.MODEL_ADAPTER),
        ("checkpoint.c", None, True, DifferenceCategory.MODEL_ADAPTER),
    ]


def test_records_are_frozen_and_json():
    removed = differences_after(drop_norm)[1]
    record = json.loads(json.dumps(removed.to_dict()))
    assert (record["reference"]["shape"], record["candidate"], record["category"]) == (
        [64],
        None,
        "model_adapter",
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        removed.path = "other"


def test_a_classifier_replaces_the_default():
    differences = differences_after(
        drop_norm, classifier=lambda path, a, b: (DifferenceCategory.GENERIC_HF, path)
    )
    assert [(d.category.name, d.reason) for d in differences] == [("GENERIC_HF", d.path) for d in differences]


@pytest.mark.parametrize("classifier", [3, lambda *_: None, lambda *_: ("no such category", "why")])
def test_a_bad_classifier(classifier):
    with pytest.raises(ValueError, match="classifier"):
        differences_after(drop_norm, classifier=classifier)


def test_a_model_in_place_of_its_inventory():
    with pytest.raises(ValueError, match="candidate=Identity"):
        diff_inventories(build_model_inventory(nn.Identity()), nn.Identity())
