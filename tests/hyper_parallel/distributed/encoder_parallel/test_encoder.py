"""What the `encoder` check leaves out: frozen towers, bad batches and the number of collectives."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import hyper_parallel
from conformance.families.batches import make_batch
from conformance.families.catalogue import FAMILIES
from conformance.families.reference import build_reference
from conformance.families.subject import BASE, Subject
from hyper_parallel import parallelize
from tests.models import assert_close, assert_same_gradients, beside, mesh_of, small_batch, small_model


def with_labels(name, family):
    inputs = small_batch(name, family)
    return inputs | {
        "labels": inputs["input_ids"].masked_fill(inputs["attention_mask"].roll(1, 1) == 0, -100)
    }


def train(family, mesh, names, frozen, checkpointed):
    reference = small_model(family).train()
    reference.model.visual.requires_grad_(not frozen)
    model, _ = beside(reference, mesh, encoder_cp=2 if "tp" in mesh else 1)
    if checkpointed:
        model.activation_checkpointing_enable()
    by_shard = [with_labels(name, family) for name in names]
    loss = hyper_parallel.train_step(model, by_shard[dist.get_rank() * len(names) // dist.get_world_size()])
    count = sum(int((batch["labels"][:, 1:] != -100).sum()) for batch in by_shard)
    expected = sum(reference(**batch, num_items_in_batch=count).loss for batch in by_shard)
    expected.backward()
    assert_close(loss, expected)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize(
    ("family", "mesh", "names", "frozen", "checkpointed"),
    [
        ("qwen3_vl", "fsdp=2", ["mixed images", "no image"], True, False),
        ("qwen3_vl", "fsdp=2", ["no image", "no image"], False, False),
        ("qwen2_vl", "dp=2", ["a video", "two images"], False, True),
        ("qwen2_5_vl", "fsdp=2,tp=2", ["no image", "mixed images"], False, True),
        ("qwen3_vl", "tp=2", ["a video and an image"], True, False),
        ("qwen3_vl", "cp=2", ["a video and an image"], True, True),
        ("qwen3_vl", "fsdp=2,cp=2", ["no image", "mixed images"], False, False),
    ],
)
def test_a_step_gives_the_references_gradients(ranks, family, mesh, names, frozen, checkpointed):
    ranks(2 ** mesh.count("=")).run(train, family, mesh, names, frozen, checkpointed)


def train_with_the_tower_of_qwen3_5(name):
    subject = Subject(
        replace(FAMILIES[name], tower=FAMILIES["qwen3_5"].tower), replace(BASE, sees_images=True)
    )
    model, reference = beside(build_reference(subject).train(), "tp=2", encoder_cp=2)
    batch = make_batch(subject, "two images", 0)
    losses = [each(**batch.inputs, labels=batch.labels).loss for each in (model, reference)]
    assert_close(*losses)
    sum(losses).backward()
    assert_same_gradients(model.model.visual, reference.model.visual)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "qwen4", "qwen4_moe"])
def test_a_family_that_is_judged_as_a_text_model_shares_its_tower_too(ranks, name):
    ranks(2).run(train_with_the_tower_of_qwen3_5, name)


def spoil_one_ranks_batch(mesh):
    model, good = parallelize(small_model("qwen2_vl"), mesh_of(mesh)), small_batch("mixed images", "qwen2_vl")
    shorter = good["input_ids"].clone()
    shorter[0, (shorter[0] == 5).nonzero()[4]] = 9
    bad = [
        ({"pixel_values": good["pixel_values"][:-1]}, "image 5 .* ends at patch"),
        ({"input_ids": shorter}, r"image 1 \(grid 1 x 10 x 6\) .* fewer image tokens"),
    ]
    if mesh == "tp=2":
        bad += [
            ({"pixel_values": change}, "differ between ranks") for change in (None, -good["pixel_values"])
        ]
    for change, message in bad:
        with pytest.raises(ValueError, match=message):
            model(**good | (change if dist.get_rank() else {}))
    assert_close(model(**good).logits[0], small_model("qwen2_vl")(**good).logits[0])


@pytest.mark.parametrize("mesh", ["tp=2", "fsdp=2"])
def test_one_ranks_bad_batch_raises_on_all_and_loses_nothing(ranks, mesh):
    ranks(2).run(spoil_one_ranks_batch, mesh)


def spoil_one_shards_step(mesh):
    reference, good = small_model("qwen2_vl").train(), with_labels("mixed images", "qwen2_vl")
    model, _ = beside(reference, mesh)
    shorter = good["input_ids"].clone()
    shorter[0, (shorter[0] == 5).nonzero()[4]] = 9
    embeddings = reference.get_input_embeddings()(shorter).detach()
    for change, message in [
        ({name: good[name][:0] for name in ("pixel_values", "image_grid_thw")}, "pixel_values is empty"),
        ({"mm_token_type_ids": None}, "mm_token_type_ids"),
        ({"input_ids": None, "inputs_embeds": embeddings}, "do not match"),
    ]:
        batch = good | (change if dist.get_rank() >= dist.get_world_size() // 2 else {})
        with pytest.raises(ValueError, match=message):
            hyper_parallel.train_step(model, {name: each for name, each in batch.items() if each is not None})
    expected = reference(**good).loss
    expected.backward()
    assert_close(hyper_parallel.train_step(model, good), expected)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("mesh", ["dp=2", "fsdp=2,tp=2"])
def test_what_the_model_itself_refuses_on_one_shard_raises_on_all(ranks, mesh):
    ranks(2 ** mesh.count("=")).run(spoil_one_shards_step, mesh)


def refuse_shuffled_ranks():
    mesh = DeviceMesh("cpu", [[0, 2], [1, 3]], mesh_dim_names=("cp", "tp"))
    with pytest.raises(ValueError, match="ranks in rising order"):
        parallelize(small_model("qwen2_vl"), mesh)


def test_a_team_whose_ranks_are_out_of_order_is_refused(ranks):
    ranks(4).run(refuse_shuffled_ranks)


def encode(images):
    tower = parallelize(small_model("qwen2_5_vl"), mesh_of("tp=2"), encoder_cp=2).model.visual
    tower(torch.ones(24 * images, 24, dtype=torch.float64), torch.tensor([[1, 4, 6]] * images))


def test_the_collectives_do_not_grow_with_the_images(ranks):
    pool, counts = ranks(2), []
    for images in (1, 30):
        pool.run(encode, images)
        counts.append(sum(call.op == "all_to_all" for call in pool.journals()[0]))
    assert counts == [4, 4]


def features_that_hooks_see(mesh, sp, how):
    reference, batch = small_model("qwen3_vl"), with_labels("one huge image among small ones", "qwen3_vl")
    model, reference = beside(reference, mesh, sp=sp)
    features, embeddings = [], []
    for each in (model, reference):
        each.model.visual.register_forward_hook(lambda _, args, output: features.append(output.pooler_output))
        each.get_decoder().register_forward_pre_hook(
            lambda _, args, kwargs: embeddings.append(kwargs["inputs_embeds"]), with_kwargs=True
        )
    reference(**batch)
    if how == "train_step":
        hyper_parallel.train_step(model, batch)
    else:
        config = hyper_parallel.GenerationConfig(max_new_tokens=1, context_parallel_cache=True)
        prompts = {name: value for name, value in batch.items() if name != "labels"}
        hyper_parallel.generate(model, generation_config=config, **prompts)
    for expected, found in (features, embeddings):
        assert_close(found, expected)


@pytest.mark.parametrize(
    ("mesh", "sp", "how"),
    [("cp=2", False, "train_step"), ("cp=2", False, "generate"), ("tp=2", True, "train_step")],
)
def test_hooks_see_all_features_where_the_sequence_is_cut(ranks, mesh, sp, how):
    ranks(2).run(features_that_hooks_see, mesh, sp, how)


def refuse_to_cut(path):
    with pytest.raises(ValueError, match="needs an entry that replaces"):
        parallelize(small_model("qwen2_vl"), mesh_of("tp=2"), path, encoder_cp=2)
    with pytest.raises(NotImplementedError, match="no tower"):
        parallelize(small_model(), mesh_of("tp=2"), encoder_cp=2)


def test_images_are_not_cut_under_the_towers_own_attention(ranks, tmp_path):
    (tmp_path / "recipe.yaml").write_text(
        "{encoder: hyper_parallel.models.qwen2_vl.adapter.ENCODER, plan_overrides: []}"
    )
    ranks(2).run(refuse_to_cut, tmp_path / "recipe.yaml")
