import copy

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor

import hyper_parallel
from hyper_parallel import build_mesh, from_pretrained, parallelize
from tests.models import assert_close, assert_same_gradients, small_batch, small_model


def tp_mesh():
    return build_mesh(f"tp={dist.get_world_size()}")


def test_released_names_stay():
    released = {"parallelize", "from_pretrained", "build_mesh", "generate", "GenerationConfig", "Layout"}
    assert released <= set(hyper_parallel.__all__)


def share_held(family):
    model = parallelize(small_model(family), tp_mesh())
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    return {
        parameter.to_local().numel() / parameter.numel()
        for name, parameter in model.named_parameters()
        if parameter.ndim == 2 and "visual" not in name
    }


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "llama", "qwen2_5_vl"])
def test_a_rank_holds_its_share_of_every_matrix(ranks, family):
    assert ranks(4).run(share_held, family) == [{1 / 4}] * 4


def train(fields, checkpointing=False, frozen=None, family="qwen3", batch="right-padded"):
    reference = small_model(family, **fields).train()
    for name, parameter in reference.named_parameters():
        parameter.requires_grad = not (frozen and frozen in name)
    model = parallelize(copy.deepcopy(reference), tp_mesh())
    if checkpointing:
        model.activation_checkpointing_enable()
    inputs = small_batch(batch, family)
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"].roll(1, 1) == 0, -100)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.05, momentum=0.9) for each in (model, reference)]
    for _ in range(2):
        for each in (model, reference):
            each.zero_grad()
            each(**inputs, labels=labels).loss.backward()
        assert_same_gradients(model, reference)
        for optimizer in optimizers:
            optimizer.step()
    for parameter, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(parameter, expected)
    return True


@pytest.mark.parametrize(
    "fields",
    [
        {"num_attention_heads": 2, "num_key_value_heads": 1, "attention_bias": True},
        {"num_attention_heads": 7, "num_key_value_heads": 7},
        {"num_attention_heads": 14, "num_key_value_heads": 2, "tie_word_embeddings": True},
        {"intermediate_size": 2},
    ],
    ids=["idle ranks", "prime heads", "as in Qwen2.5-0.5B", "empty MLP shards"],
)
def test_two_training_steps_match_at_awkward_sizes(ranks, fields):
    assert all(ranks(4).run(train, fields))


@pytest.mark.parametrize("frozen", ["norm", "embed_tokens", "layers.0"])
def test_frozen_parameters_stay_frozen(ranks, frozen):
    assert all(ranks(2).run(train, {}, False, frozen))


@pytest.mark.parametrize(("family", "batch"), [("qwen3", "right-padded"), ("qwen2_5_vl", "one image")])
def test_gradient_checkpointing_matches(ranks, family, batch):
    assert all(ranks(2).run(train, {}, True, None, family, batch))


def test_a_frozen_tower_keeps_idle_ranks_in_step(ranks):
    assert all(ranks(2).run(train, {}, False, "visual", "qwen2_5_vl", "one image"))


def beam_search(family, batch):
    reference = small_model(family)
    arguments = {**small_batch(batch, family), "num_beams": 3, "max_new_tokens": 5, "pad_token_id": 1}
    model = parallelize(copy.deepcopy(reference), tp_mesh())
    return model.generate(**arguments).equal(reference.generate(**arguments))


@pytest.mark.parametrize(("family", "batch"), [("qwen3", "prompts"), ("qwen2_5_vl", "mixed images")])
def test_beam_search_matches(ranks, family, batch):
    assert all(ranks(2).run(beam_search, family, batch))


def logits_for_a_video():
    reference = small_model("qwen2_5_vl")
    ids = torch.tensor([[9, *[reference.config.video_token_id] * 4, 10]])
    inputs = {
        "input_ids": ids,
        "mm_token_type_ids": (ids == reference.config.video_token_id).int() * 2,
        "pixel_values_videos": torch.arange(16 * 24).view(16, 24).double().sin(),
        "video_grid_thw": torch.tensor([[2, 2, 4]]),
    }
    return parallelize(copy.deepcopy(reference), tp_mesh())(**inputs).logits.detach(), reference(
        **inputs
    ).logits.detach()


def test_videos_pass_the_dealt_tower(ranks):
    for found, expected in ranks(2).run(logits_for_a_video):
        assert_close(found, expected)


def logits_from_unlike_weights():
    model = small_model()
    model.model.norm.weight.data += dist.get_rank()
    model.lm_head.weight.data += dist.get_rank()
    return parallelize(model, tp_mesh())(**small_batch("unmasked")).logits.detach()


def test_the_weights_are_the_first_ranks(ranks):
    for logits in ranks(2).run(logits_from_unlike_weights):
        assert_close(logits, small_model()(**small_batch("unmasked")).logits)


def load_and_run(folder, family, batch):
    model = from_pretrained(folder, tp_mesh(), dtype=torch.float64)
    return model(**small_batch(batch, family)).logits.detach()


@pytest.mark.parametrize(("family", "batch"), [("llama", "unmasked"), ("qwen2_5_vl", "two images")])
def test_from_pretrained_gives_the_saved_model(ranks, tmp_path, family, batch):
    reference = small_model(family, tie_word_embeddings=True)
    reference.save_pretrained(tmp_path)
    for logits in ranks(2).run(load_and_run, tmp_path, family, batch):
        assert_close(logits, reference(**small_batch(batch, family)).logits)


def save(folder):
    model = parallelize(small_model(tie_word_embeddings=True, vocab_size=97), tp_mesh())
    with pytest.raises(OSError, match="Not a directory"):
        model.save_pretrained("/dev/null/model")
    model.save_pretrained(folder)


def test_save_pretrained_writes_the_whole_model(ranks, tmp_path):
    ranks(2).run(save, tmp_path)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    expected = small_model(tie_word_embeddings=True, vocab_size=97).state_dict()
    torch.testing.assert_close(saved, expected, rtol=0, atol=0)


def classifier_gradient(folder):
    model = from_pretrained(folder, tp_mesh()).train()
    torch.manual_seed(dist.get_rank())
    model(**small_batch("unmasked")).logits.square().sum().backward()
    return model.score.weight.grad.to_local()


def test_a_saved_classifier_loads_and_its_replicas_agree_under_dropout(ranks, tmp_path):
    transformers.Qwen3ForTokenClassification(small_model().config).save_pretrained(tmp_path)
    first, second = ranks(2).run(classifier_gradient, tmp_path)
    assert first.equal(second)


def gradients_after_later_changes():
    reference = small_model()
    gradients = []
    for model in (copy.deepcopy(parallelize(copy.deepcopy(reference), tp_mesh())).to("cpu"), reference):
        gain = torch.ones(64, requires_grad=True)
        model.model.layers[0].mlp.register_forward_pre_hook(lambda _, args, gain=gain: (args[0] * gain,))
        model(**small_batch("unmasked")).logits.square().mean().backward()
        shared = model.model.layers[0].self_attn.q_norm.weight.grad
        gradients.append([gain.grad, shared.to_local() if isinstance(shared, DTensor) else shared])
    return gradients


def test_copying_moving_and_hooking_a_parallel_model_keep_gradients_whole(ranks):
    for found, expected in ranks(2).run(gradients_after_later_changes):
        assert_close(found, expected)


def reject_bad_calls(folder):
    mesh = tp_mesh()
    with pytest.raises(ValueError, match="needs 3 ranks, but there are 2"):
        build_mesh("tp=3")
    with pytest.raises(ValueError, match="'tp2' is not AXIS=SIZE"):
        build_mesh("tp2")
    with pytest.raises(ValueError, match="mesh='tp=2'"):
        parallelize(small_model(), "tp=2")
    with pytest.raises(ValueError, match="path_or_id="):
        from_pretrained(folder, mesh)
    with pytest.raises(ValueError, match="ep=3 does not divide"):
        parallelize(small_model("qwen3_moe"), mesh, ep=3)
    with pytest.raises(NotImplementedError, match="the recipe finds none"):
        parallelize(small_model(), mesh, ep=2)
    with pytest.raises(NotImplementedError, match="Linear is no transformers model, so it needs a recipe"):
        parallelize(torch.nn.Linear(2, 2), mesh)
    model = parallelize(small_model(), mesh)
    with pytest.raises(ValueError, match="already parallel"):
        parallelize(model, mesh)
    with pytest.raises(ValueError, match="input_ids holds 96"):
        model(torch.tensor([[96]]))
    return model(torch.tensor([[95]])).logits.shape


def test_bad_calls_raise_on_every_rank_and_lose_nothing(ranks, tmp_path):
    assert ranks(2).run(reject_bad_calls, tmp_path) == [(1, 1, 96)] * 2
