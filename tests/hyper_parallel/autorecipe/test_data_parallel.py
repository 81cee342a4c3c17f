"""dp and fsdp without a recipe, where the ranks' calls differ."""

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

from conformance.families.weights import randomise
from hyper_parallel import load_checkpoint, save_checkpoint, train_step
from tests.hyper_parallel.autorecipe.tiny import SIZES, assert_near, assert_near_gradients, built, rows, tiny
from tests.models import beside

IMAGE = 5


def llava():
    vision = {"model_type": "clip_vision_model", "hidden_size": 16, "intermediate_size": 24, "image_size": 4}
    vision |= {"patch_size": 2, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = {"model_type": "llama", "intermediate_size": 40, **SIZES}
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=IMAGE)
    return built(config, "ImageTextToText")


def with_an_image(batch):
    batch["input_ids"][0, 1:5] = IMAGE
    return batch | {"pixel_values": torch.randn(1, 3, 4, 4, generator=torch.Generator().manual_seed(0))}


def backward_of_each(model, reference, batches):
    model(**batches[dist.get_rank()]).loss.backward()
    (sum(reference(**batch).loss for batch in batches) / len(batches)).backward()
    assert_near_gradients(model, reference)
    model.zero_grad()
    reference.zero_grad()


def one_rank_skips_the_tower(mesh, frozen):
    reference = llava()
    for part in (reference.model.language_model, reference.lm_head):
        part.requires_grad_(not frozen)
    model, reference = beside(reference, mesh)
    if not frozen:
        backward_of_each(model, reference, [rows(), rows(seed=1)])  # no rank's tower gets a gradient
    backward_of_each(model, reference, [rows(), with_an_image(rows(seed=1))])


@pytest.mark.parametrize(("mesh", "frozen"), [("dp=2", False), ("fsdp=2", False), ("fsdp=2", True)])
def test_one_rank_skips_the_tower(ranks, mesh, frozen):
    ranks(2).run(one_rank_skips_the_tower, mesh, frozen)


class WithATemperature(transformers.GPT2LMHeadModel):
    def __init__(self, config):
        super().__init__(config)
        self.temperature = nn.Parameter(torch.tensor(0.7))
        self.lm_head.register_forward_pre_hook(self._scale)

    def _scale(self, head, args):
        return args[0] * self.temperature


def a_scalar_is_trained_and_saved(mesh, folder):
    torch.manual_seed(0)
    model, reference = beside(WithATemperature(tiny("gpt2").config).eval(), mesh)
    batches = [rows(seed=seed) for seed in (0, 1) for _ in range(dist.get_world_size() // 2)]
    backward_of_each(model, reference, batches)
    save_checkpoint(folder, model)
    nn.init.zeros_(model.temperature)
    load_checkpoint(folder, model)
    backward_of_each(model, reference, batches)


@pytest.mark.parametrize(("mesh", "size"), [("fsdp=2", 2), ("dp=2,tp=2", 4)])
def test_a_scalar_is_trained_and_saved(ranks, mesh, size, tmp_path):
    ranks(size).run(a_scalar_is_trained_and_saved, mesh, tmp_path)


def the_ranks_drop_other_layers():
    model, reference = beside(
        tiny("opt", ffn_dim=40, word_embed_proj_dim=48, layerdrop=0.5, dropout=0.0), "fsdp=2"
    )
    first, second = (each.train().model.decoder for each in (model, reference))
    first.layerdrop = [0.0, 2.0][dist.get_rank()]
    model(**rows()).loss.backward()
    for second.layerdrop in (0.0, 2.0):
        (reference(**rows()).loss / 2).backward()
    assert_near_gradients(model, reference)


def test_the_ranks_drop_other_layers(ranks):
    ranks(2).run(the_ranks_drop_other_layers)


class ListedExperts(nn.Module):
    """As in much custom code: a module for each expert, called only if it has tokens."""

    def __init__(self, width):
        super().__init__()
        self.router = nn.Linear(width, 32)
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(32))
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, hidden):
        weights, choices = self.router(hidden).softmax(-1).max(-1)
        output = torch.zeros_like(hidden)
        for expert in choices.unique().tolist():
            output[choices == expert] = self.experts[expert](hidden[choices == expert])
        return output * weights[..., None] * self.gain


class CustomModel(transformers.GPT2LMHeadModel):
    def __init__(self, config):
        super().__init__(config)
        for layer in self.transformer.h:
            layer.mlp = ListedExperts(config.hidden_size)


def the_ranks_choose_other_experts():
    randomise(reference := CustomModel(transformers.GPT2Config(**SIZES)).eval(), 0)
    backward_of_each(*beside(reference, "fsdp=2"), [rows(), rows(seed=1)])


def test_the_ranks_choose_other_experts(ranks):
    ranks(2).run(the_ranks_choose_other_experts)


def each_batch_chooses_other_experts():
    randomise(reference := CustomModel(transformers.GPT2Config(**SIZES)).eval(), 0)
    assert_a_step_equals_one_large_batch(*beside(reference, "dp=2"), [rows(seed=seed) for seed in range(4)])


def test_each_batch_chooses_other_experts(ranks):
    ranks(2).run(each_batch_chooses_other_experts)


def a_loss_of_its_own_is_a_mean_over_all_labels(model_type, auto, fields):
    model, reference = beside(tiny(model_type, auto, **fields), "dp=2")
    batches = [rows(seed=seed) for seed in range(4)]
    batches[3]["labels"][:] = -100
    assert_a_step_equals_one_large_batch(model, reference, batches)


def a_loss_of_its_own_is_smoothed():
    model, reference = beside(tiny("bert", "MaskedLM", intermediate_size=40), "dp=2")
    batch = rows()
    logits = reference(**batch).logits.flatten(0, 1)
    expected = nn.functional.cross_entropy(logits, batch["labels"].flatten(), label_smoothing=0.2)
    expected.backward()
    assert_near(train_step(model, batch, label_smoothing=0.2), expected.detach())
    assert_near_gradients(model, reference)


def test_a_loss_of_its_own_is_smoothed(ranks):
    ranks(2).run(a_loss_of_its_own_is_smoothed)


def assert_a_step_equals_one_large_batch(model, reference, batches):
    joined = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
    (expected := reference(**joined).loss).backward()
    assert_near(train_step(model, batches[dist.get_rank() :: 2]), expected.detach())
    assert_near_gradients(model, reference)


@pytest.mark.parametrize(
    ("model_type", "auto", "fields"),
    [("bert", "MaskedLM", {"intermediate_size": 40}), ("mamba", "CausalLM", {"state_size": 4})],
)
def test_a_loss_of_its_own_is_a_mean_over_all_labels(ranks, model_type, auto, fields):
    ranks(2).run(a_loss_of_its_own_is_a_mean_over_all_labels, model_type, auto, fields)
