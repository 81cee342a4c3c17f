"""A vision tower under pp, beside other axes and with features that pass through a stage."""

import pytest
import torch
import torch.distributed as dist

from hyper_parallel import parallelize, train_step
from tests.hyper_parallel.distributed.encoder_parallel.test_encoder import with_labels
from tests.models import assert_close, assert_same_gradients, beside, mesh_of, small_batch, small_model

# The tower feeds the first three layers.
DEEP = {
    "text_config.num_hidden_layers": 4,
    "vision_config.depth": 3,
    "vision_config.deepstack_visual_indexes": [0, 1, 2],
}


def step(mesh, options, names_by_shard):
    model, reference = beside(small_model("qwen3_vl", **DEEP).train(), mesh, **options)
    model.activation_checkpointing_enable()
    by_shard = [[with_labels(name, "qwen3_vl") for name in names] for names in names_by_shard]
    loss = train_step(model, by_shard[dist.get_rank() % len(by_shard)])
    batches = [batch for own in by_shard for batch in own]
    count = sum(int((batch["labels"][:, 1:] != -100).sum()) for batch in batches)
    expected = sum(reference(**batch, num_items_in_batch=count).loss for batch in batches)
    expected.backward()
    assert_close(loss, expected)
    assert_same_gradients(model, reference)
    return any("visual" in name for name, _ in model.named_parameters())


@pytest.mark.parametrize(
    ("mesh", "options", "names_by_shard", "ranks_with_the_tower"),
    [
        ("pp=4", {}, [["two images", "no image", "a video and an image", "one image"]], 1),
        ("pp=2,cp=2", {"encoder_cp": 2}, [["a video and an image", "no image"]], 2),
        ("pp=2,tp=2", {"sp": True, "pp_layers": [1, 3]}, [["no image", "two images"]], 2),
        ("pp=2,fsdp=2", {}, [["two images", "no image"], ["no image", "a video"]], 2),
    ],
    ids=str,
)
def test_features_reach_the_layers_of_later_stages(
    ranks, mesh, options, names_by_shard, ranks_with_the_tower
):
    holds_the_tower = ranks(4).run(step, mesh, options, names_by_shard)
    assert holds_the_tower == [rank < ranks_with_the_tower for rank in range(4)]


def generate_from_images(mesh):
    model, reference = beside(small_model("qwen3_vl", **DEEP), mesh)
    prompts = small_batch("two images", "qwen3_vl") | {"max_new_tokens": 2, "pad_token_id": 0}
    for settings in ({"num_beams": 2}, {"prefill_chunk_size": 5}, {"use_cache": False}):
        found, expected = (
            each.generate(**prompts, **settings, output_logits=True, return_dict_in_generate=True).logits
            for each in (model, reference)
        )
        assert_close(found, expected)


def test_generate_takes_images_with_beams_in_chunks_and_without_a_cache(ranks):
    ranks(4).run(generate_from_images, "pp=2,cp=2")


def bad_calls():
    model, good = parallelize(small_model("qwen2_vl"), mesh_of("pp=2")), with_labels("two images", "qwen2_vl")
    for change, message in (
        ({"mm_token_type_ids": None}, "mm_token_type_ids"),
        ({"pixel_values": good["pixel_values"][:-4]}, "image 1"),
    ):
        with pytest.raises(ValueError, match=message):
            model(**good | change)
        with pytest.raises(ValueError, match=message):
            train_step(model, [good, good | change])
    with pytest.raises(ValueError, match="differ between ranks"):
        train_step(model, good | {"pixel_values": good["pixel_values"] + dist.get_rank()})
    assert_close(model(**good).loss, small_model("qwen2_vl")(**good).loss)
    n_grams = {"text_config.ple_layer_ids": [1], "text_config.eos_token_id": 2}
    with pytest.raises(NotImplementedError, match="needs input_ids"):
        parallelize(small_model("qwen4_moe", **n_grams), mesh_of("pp=2"))(inputs_embeds=torch.ones(1, 3, 64))


def test_a_bad_call_raises_on_every_stage(ranks):
    ranks(2).run(bad_calls)
