"""Vision towers under tp, without a recipe."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.tensor import Shard

from hyper_parallel import parallelize, train_step
from hyper_parallel.autorecipe.inference import infer_recipe
from tests.hyper_parallel.autorecipe.tiny import SIZES, assert_near, assert_near_gradients, built, rows
from tests.models import beside, mesh_of

IMAGE = 5
TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWER |= {"image_size": 4, "patch_size": 2}
TEXT = {"intermediate_size": 40, "num_key_value_heads": 2, "head_dim": 8, **SIZES}


def llava_config(tower="clip_vision_model", **fields):
    return transformers.LlavaConfig(
        vision_config={"model_type": tower, **TOWER, **fields},
        text_config={"model_type": "llama", **TEXT},
        image_token_index=IMAGE,
    )


def llava(**fields):
    return built(llava_config(**fields), "ImageTextToText")


def gemma3():
    config = transformers.Gemma3Config(
        vision_config=TOWER, text_config=TEXT, image_token_index=IMAGE, mm_tokens_per_image=4
    )
    return built(config, "ImageTextToText")


def with_images(*counts, seed=0):
    """So many in each of two rows. An image takes four tokens."""
    batch = rows(seed=seed)
    batch = {name: torch.cat([each, each[:, -1:].expand(-1, 9)], 1) for name, each in batch.items()}
    for row, count in enumerate(counts):
        batch["input_ids"][row, 5 : 5 + 4 * count] = IMAGE
    pixels = torch.randn(sum(counts), 3, 4, 4, generator=torch.Generator().manual_seed(seed))
    return batch | ({"pixel_values": pixels} if sum(counts) else {})


def assert_same_step(model, reference, batches, shard=0):
    """All `batches` have equally many labels."""
    expected = sum(reference(**batch).loss for batch in batches) / len(batches)
    expected.backward()
    assert_near(train_step(model, batches[shard]), expected)
    assert_near_gradients(model, reference)
    model.zero_grad()
    reference.zero_grad()


def assert_same_generation(model, reference, batch, **options):
    prompts = {name: each for name, each in batch.items() if name != "labels"}
    options |= {"max_new_tokens": 3, "do_sample": False, "suppress_tokens": [IMAGE]}
    assert model.generate(**prompts, **options).equal(reference.generate(**prompts, **options))


def each_image_runs_on_one_rank(build):
    model, reference = beside(build(), "tp=2")
    entered = []
    model.model.vision_tower.embeddings.register_forward_pre_hook(lambda _, args: entered.append(args[0]))

    batch, other = with_images(3, 2), with_images(3, 2)
    for each in (batch, other):
        each["pixel_values"].requires_grad_()
    found, expected = (
        model(**batch, output_hidden_states=True),
        reference(**other, output_hidden_states=True),
    )
    assert entered.pop().equal(batch["pixel_values"].split(3)[dist.get_rank()])
    assert_near(dict(found.image_outputs), dict(expected.image_outputs))
    (found.loss + expected.loss).backward()
    assert_near(batch["pixel_values"].grad, other["pixel_values"].grad)

    for each in (model, reference):
        each.gradient_checkpointing_enable()
        each.train()
    for counts in ((0, 1), (0, 0), (2, 2)):
        assert_same_step(model, reference, [with_images(*counts)])
    for counts, beams in (((1, 0), 1), ((2, 1), 2)):
        assert_same_generation(model.eval(), reference.eval(), with_images(*counts), num_beams=beams)

    with pytest.raises(ValueError, match="the images differ between ranks"):
        model(**with_images(1, 1) | {"pixel_values": torch.full((2, 3, 4, 4), float(dist.get_rank()))})


@pytest.mark.parametrize("build", [llava, gemma3])
def test_each_image_runs_on_one_rank(ranks, build):
    ranks(2).run(each_image_runs_on_one_rank, build)


def replicas_have_other_numbers_of_images():
    shard = dist.get_rank() // 2
    for build, frozen in (
        (llava, None),
        (llava, "language_model"),
        (gemma3, "vision_tower"),
        (pixtral, None),
    ):
        reference = build()
        if frozen:
            getattr(reference.model, frozen).requires_grad_(False)
        model, reference = beside(reference, "fsdp=2,tp=2")
        for counts in (((0, 0), (2, 1)), ((1, 0), (0, 0)), ((0, 0), (0, 0)), ((0, 1), (2, 2))):
            assert_same_step(model, reference, [with_images(*each) for each in counts], shard)
        assert_same_generation(model, reference, with_images(2 * shard, shard))


def test_replicas_have_other_numbers_of_images(ranks):
    ranks(4).run(replicas_have_other_numbers_of_images)


def equal_images_get_other_dropout_masks():
    model = parallelize(llava(attention_dropout=0.5), mesh_of("tp=2")).train()
    torch.manual_seed(0)
    batch = with_images(1, 1)
    first, second = model(
        **batch | {"pixel_values": batch["pixel_values"][[0, 0]]}
    ).image_outputs.pooler_output
    assert not first.allclose(second)


def test_equal_images_get_other_dropout_masks(ranks):
    ranks(2).run(equal_images_get_other_dropout_masks)


def pixtral():
    """Its tower joins all images' patches in one sequence."""
    config = llava_config("pixtral", head_dim=8)
    config.vision_feature_select_strategy = "full"
    return built(config, "ImageTextToText")


def a_tower_that_joins_its_images_is_split(recipe):
    model, reference = beside(pixtral(), "tp=2")
    for name, weight in model.model.vision_tower.transformer.named_parameters():
        assert isinstance(weight.placements[0], Shard) == (weight.ndim == 2), name
    assert_same_step(model, reference, [with_images(2, 1)])
    assert_same_generation(model, reference, with_images(2, 1))

    model = parallelize(copy.deepcopy(reference), mesh_of("tp=2"), recipe=recipe)
    with pytest.raises(ValueError, match=r"must return a row for each image, but gives \(1, 8, 16\) for 2"):
        model(**with_images(2, 1))


def test_a_tower_that_joins_its_images_is_split(ranks, tmp_path):
    (recipe := tmp_path / "recipe.yaml").write_text("plan_overrides: []\nshared_towers: [model.vision_tower]")
    ranks(2).run(a_tower_that_joins_its_images_is_split, str(recipe))


class WithABatchNorm(transformers.LlavaForConditionalGeneration):
    """In evaluation mode, it treats each image on its own."""

    def __init__(self, config):
        super().__init__(config)
        embeddings = self.model.vision_tower.embeddings
        embeddings.norm = nn.BatchNorm2d(3)
        embeddings.register_forward_pre_hook(lambda module, args: (module.norm(args[0]), *args[1:]))


def test_a_tower_whose_images_meet_in_training_is_not_shared():
    recipe = infer_recipe(WithABatchNorm(llava_config()), {"tp": 2}).recipe
    assert not recipe.shared_towers
    assert any("vision_tower" in entry.match for entry in recipe.plan_overrides)


def test_a_tower_that_no_small_image_reaches_stays_whole_with_the_reason():
    (model := llava()).config.vision_feature_layer = 7
    inferred = infer_recipe(model, {"tp": 2})
    assert not inferred.recipe.shared_towers
    (note,) = (str(each) for each in inferred.notes if each.part == "model.vision_tower")
    assert "stays whole under tp" in note
    assert "no small copy of it runs with images" in note


def with_a_grid():
    tower = {"depth": 2, "hidden_size": 16, "num_heads": 2, "intermediate_size": 24, "out_hidden_size": 48}
    rotary = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = TEXT | {"rope_parameters": rotary, "eos_token_id": 2}
    return transformers.Glm4vConfig(vision_config=tower | {"patch_size": 2}, text_config=text)


def with_positions():
    tower = TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}
    text = TEXT | {"global_head_dim": 8, "vocab_size_per_layer_input": 97, "hidden_size_per_layer_input": 8}
    return transformers.Gemma4Config(vision_config=tower, text_config=text)


@pytest.mark.parametrize("config", [with_a_grid, with_positions])
def test_a_tower_that_takes_patches_is_split_by_heads_and_units(config):
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(config())
    entries = infer_recipe(model, {"tp": 2}).recipe.plan_overrides
    assert {"sliced", "mlp"} <= {entry.style for entry in entries if entry.match.startswith("model.vis")}
