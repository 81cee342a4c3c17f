"""Faults in the code that all models share: the parallel styles and `generate`."""

import torch
import torch.distributed as dist
from two_ranks import TP, WRONG, load, logits_error, raises, show, tokens, wrong_gradients


def ranks_sample_apart():
    _, split = load("llama", TP, {})

    def sampled_by_rank(seed):
        torch.manual_seed(seed)
        drawn = split.generate(tokens()[:1], do_sample=True, max_new_tokens=6)[0, -6:].tolist()
        dist.all_gather_object(both := [None, None], drawn)
        return both

    apart, together = sampled_by_rank(dist.get_rank()), sampled_by_rank(0)
    show("a seed for each rank:", apart, "one seed:", together)
    assert apart[0] != apart[1]
    assert together[0] == together[1]


def accumulated_gradient_summed_again():
    models = load("qwen3", TP, {"head_dim": 8})
    assert not wrong_gradients(*models, batches=1)
    wrong = wrong_gradients(*models, batches=2)
    show("right after one batch; after two:", wrong)
    assert {name.split(".")[-2] for name in wrong} == {"q_norm", "k_norm"}


def dropout_wrong_under_either_seeding():
    _, split = load("phi", TP, {"attention_dropout": 0.25, "resid_pdrop": 0.25}, attn_implementation="eager")
    layer, seen = split.train().model.layers[0], {}
    layer.register_forward_hook(lambda _, args, output: seen.update(residual=output.detach()))
    layer.self_attn.register_forward_hook(lambda _, args, output: seen.update(heads_masks=output[1] == 0))

    def equal_on_both_ranks(seed):
        torch.manual_seed(seed)
        split(tokens())
        dist.all_gather_object(both := [None, None], seen)
        return {name for name in seen if both[0][name].equal(both[1][name])}

    apart, together = equal_on_both_ranks(dist.get_rank()), equal_on_both_ranks(0)
    show("equal on both ranks, with a seed for each:", apart, "with one seed:", together)
    assert "residual" not in apart
    assert "heads_masks" in together


def heads_cut_in_two():
    nine_heads = {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3}
    show(raises("is invalid for input of size", logits_error, *load("mistral", TP, nine_heads)))
    whole_heads = {f"model.layers.*.self_attn.{name}_proj": "unit_colwise" for name in "qkv"}
    whole_heads["model.layers.*.self_attn.o_proj"] = "unit_rowwise"
    assert logits_error(*load("mistral", TP | {"tp_plan": whole_heads}, nine_heads)) < WRONG
