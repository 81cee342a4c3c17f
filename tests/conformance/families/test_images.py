"""A discovered model that has a vision tower is given images."""

import functools
from dataclasses import replace
from pathlib import Path

import pytest

from conformance.families.batches import batch_names, make_batch
from conformance.families.discovery import discover_family, family
from conformance.families.image_layouts import placeholder_id
from conformance.families.reference import build_reference, reference_config
from conformance.families.subject import Subject, as_fields
from conformance.judge.process import JudgeProcess
from conformance.plan.cases import Case, PortSpec
from conformance.plan.meshes import parse_mesh
from conformance.plan.selection import checks_of
from conformance.reference.reach import unreached_weights

PORTS = Path(__file__).with_name("image_ports.py")
# Each type's layout, whether its prompts have images, and the weights that still no batch reaches.
TOWERS = {
    "fuyu": ("patches", True, ()),
    "gemma3": ("squares", True, ()),
    "gemma4": ("pooled patches", True, ()),
    "gemma4_unified": ("merged patches", True, ()),
    "got_ocr2": ("squares", True, ()),
    "phi4_multimodal": ("crops", False, ("model.embed_tokens_extend.audio_embed.*",)),
    "idefics2": ("masked squares", True, ()),
    "idefics3": ("masked squares", True, ()),
    "mllama.image_text": ("cross-attended tiles", True, ()),
    "granite_docling": ("flagged squares", True, ("model.vision_model.connector.fine.*",)),
    "lfm2_vl": ("masked patches", True, ()),
    "minicpmv4_6": ("strip", True, ()),
    "kimi_k25": ("square grids", True, ()),
    "video_llama_3": ("grids with merges", True, ()),
    "hy_v4_vl": ("lined grids", True, ()),
    "hunyuan_vl": ("framed grids", True, ("model.vision_tower.patch_merger.image_sep",)),
    # These need their images between delimiters, or fields that agree with the small tower.
    "ovis2_5": ("grids", True, ()),
    "qwen2_5_omni_thinker": ("grids", True, ("model.audio_tower.*",)),
    "llama4.image_text": ("squares", True, ()),
    "aria": ("squares", True, ()),
    "muse_glimmer": ("grids", True, ()),
}


@functools.cache
def base_of(model_type):
    """Without the search for variants, which takes most of discovery's time."""
    with family.without_side_effects():
        return Subject(family._base(model_type, None)[0].family)


@pytest.mark.parametrize("model_type", TOWERS)
def test_images_reach_the_whole_tower(model_type):
    subject = base_of(model_type)
    found = subject.family.images.layout, subject.sees_images, unreached_weights(subject)
    assert found == TOWERS[model_type]
    assert batch_names(subject)[-1] == "mixed images"
    assert "encoder" in checks_of(subject.family)

    ids = make_batch(subject, "mixed images", 0).inputs["input_ids"]
    is_image = (ids == placeholder_id(reference_config(subject))).int()
    assert (is_image.diff() == 1).sum(1).tolist() == [3, 0, 1]


def test_a_tower_that_runs_only_in_float32_gets_images():
    assert base_of("inkling2").family.images.layout == "token grids"


def test_each_row_of_tokens_has_its_own_row_of_images():
    inputs = make_batch(base_of("idefics3"), "mixed images", 0).inputs
    assert inputs["pixel_values"].flatten(2).any(2).int().tolist() == [[1, 1, 1], [0, 0, 0], [1, 0, 0]]
    assert inputs["pixel_attention_mask"].sum((2, 3)).tolist() == [[120, 120, 144], [0, 0, 0], [120, 0, 0]]


def test_a_token_attends_to_the_real_tiles_of_the_last_image_before_it():
    subject = base_of("mllama.image_text")
    inputs = make_batch(subject, "mixed images", 0).inputs
    assert inputs["input_ids"][0].tolist().index(placeholder_id(reference_config(subject))) == 4
    first, second, third = [[2, 0, 0]], [[0, 2, 0]], [[0, 0, 1]]
    tiles = inputs["cross_attention_mask"].sum(3)
    assert tiles[0].tolist() == [[0, 0, 0]] * 4 + first * 2 + second * 2 + third * 4
    assert not tiles[1].any()


def test_a_type_whose_causal_lm_leaves_the_tower_out_gets_text():
    subject = base_of("llama4")
    assert "mixed images" not in batch_names(subject)
    assert "encoder" not in checks_of(subject.family)


def test_a_tower_that_no_batch_fits_is_left_unreached():
    # The projector makes a square of tokens, so it gives 4 where 5 are announced, and no stride gives 4.
    odd = as_fields({"mm_tokens_per_image": 5, "vision_config.image_size": 20})
    fields = tuple(dict(base_of("gemma3").family.fields + odd).items())
    with family.without_side_effects():
        subject = family._base("gemma3", fields)[0]
    assert subject.family.images is None
    assert "model.vision_tower.*" in unreached_weights(subject)


def test_the_images_follow_an_override_of_their_sizes():
    sizes = as_fields({"mm_tokens_per_image": 16, "vision_config.image_size": 16})
    subject = replace(base_of("gemma3"), overrides=sizes)
    batch = make_batch(subject, "mixed images", 0)
    assert batch.pixels.shape == (4, 3, 16, 16)
    assert build_reference(subject)(**batch.inputs).logits.isfinite().all()


def test_a_switch_that_only_images_show_is_found():
    assert "use_bidirectional_attention_vision" in {each.name for each in discover_family("gemma4").variants}


@pytest.fixture(scope="module")
def judge():
    process = JudgeProcess()

    def outcome(port, check):
        spec = PortSpec(port, f"{PORTS}:{port}")
        return process.judge(Case(base_of("gemma3"), spec, parse_mesh("dp=2"), check, timeout=20))

    yield outcome
    process.close()


@pytest.mark.parametrize(
    ("port", "check", "where"),
    [
        ("TowerGivesNan", "forward", "model.vision_tower.post_layernorm"),
        ("TowerGivesNan", "generation", "model.vision_tower.post_layernorm"),
        ("TowerIsNotReduced", "backward", "model.vision_tower."),
        ("TowerIsNotReduced", "encoder", "model.vision_tower."),
    ],
)
def test_a_spoiled_tower_is_caught_and_located_and_its_twin_passes(judge, port, check, where):
    twin = judge("Replicas", check)
    assert twin.status == "passed", twin.finding or twin.reason
    assert not twin.notes
    finding = judge(port, check).finding
    assert finding.where.startswith(where), finding.message


def test_a_port_that_makes_attention_within_an_image_causal_is_caught(judge):
    assert judge("LosesTheImageMarks", "forward").finding.kind == "value"
