"""Faults in one model's plan: it splits something that the model's code needs whole, or misses a sum."""

import torch
from two_ranks import TP, WRONG, load, logits_error, raises, show, tokens, wrong_gradients

_LLAMA4 = {"head_dim": 8, "intermediate_size_mlp": 88, "num_local_experts": 8, "num_experts_per_tok": 2}
_GEMMA3N = {
    "head_dim": 8,
    "vocab_size_per_layer_input": 96,
    "hidden_size_per_layer_input": 28,
    "laurel_rank": 12,
    "layer_types": ["sliding_attention", "full_attention"],
    "num_kv_shared_layers": 0,
}


def _tp_with(rules: dict[str, str]) -> dict:
    return TP | {"tp_plan": {f"model.layers.*.{name}": style for name, style in rules.items()}}


def activation_gradient_not_summed():
    models = load("apertus", TP, {})
    assert logits_error(*models) < WRONG
    wrong = wrong_gradients(*models)
    show(wrong)
    assert {name.split(".")[-1] for name in wrong} == {"alpha_p", "alpha_n"}
    summed = _tp_with({"mlp.act_fn": "replicated_with_grad_allreduce"})
    assert not wrong_gradients(*load("apertus", summed, {}))


def head_norm_gradient_not_summed():
    experts = {"moe_intermediate_size": 24, "n_routed_experts": 8, "num_experts_per_tok": 2}
    for model_type, fields, norms in (
        ("phi", {"qk_layernorm": True}, ["q_layernorm", "k_layernorm"]),
        ("glm4_moe", experts | {"use_qk_norm": True}, ["q_norm", "k_norm"]),
    ):
        wrong = wrong_gradients(*load(model_type, TP, fields))
        show(model_type, wrong)
        assert {name.split(".")[-2] for name in wrong} == set(norms)
        summed = _tp_with({f"self_attn.{name}": "replicated_with_grad_allreduce" for name in norms})
        assert not wrong_gradients(*load(model_type, summed, fields))


def queries_meet_wrong_kv_heads():
    fields = {"hidden_size": 48, "num_attention_heads": 6, "head_dim": 8, "moe_intermediate_size": 24}
    fields |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    assert logits_error(*load("minicpm5_moe", TP, fields | {"num_key_value_heads": 2})) < WRONG
    whole, split = load("minicpm5_moe", TP, fields | {"num_key_value_heads": 3})
    size = logits_error(whole, split)
    show(f"without padding, logits off by {size:.2g}")
    assert size > WRONG
    mask = torch.ones_like(tokens())
    mask[0, :3] = 0
    whole(tokens(), mask)
    show("with padding,", raises("must match the size", split, tokens(), mask))


def norm_weight_for_all_heads():
    show(raises("must match the size", logits_error, *load("cohere", TP, {"use_qk_norm": True})))
    assert logits_error(*load("cohere", TP, {"use_qk_norm": False})) < WRONG


def queries_left_whole():
    fields = {"num_key_value_heads": 8, "kv_lora_rank": 20, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8}
    fields |= {"v_head_dim": 16, "moe_intermediate_size": 24, "n_routed_experts": 8, "q_lora_rank": None}
    show(raises("must match the size", logits_error, *load("glm4_moe_lite", TP, fields)))
    split_too = _tp_with({"self_attn.q_proj": "colwise"})
    assert not wrong_gradients(*load("glm4_moe_lite", split_too, fields))


def mask_for_all_heads():
    show(raises("must match the size", logits_error, *load("doge", TP, {})))
    gathered = {f"self_attn.{name}_proj": "colwise_gather_output" for name in "qkv"}
    gathered |= dict.fromkeys(["self_attn.dt_proj", "self_attn.o_proj"], "rowwise_split_input")
    assert logits_error(*load("doge", _tp_with(gathered), {})) < WRONG


def sparsity_from_local_statistics():
    sparse, dense = (
        logits_error(*load("gemma3n_text", TP, _GEMMA3N | {"activation_sparsity_pattern": [share, 0.0]}))
        for share in (0.95, 0.0)
    )
    show(f"logits off by {sparse:.2g}; without sparsity by {dense:.2g}")
    assert dense < WRONG < sparse


def view_changed_in_place():
    models = load("llama4_text", TP, _LLAMA4)
    assert logits_error(*models) < WRONG
    show(raises("is a view and is being modified inplace", wrong_gradients, *models))
    whole, split = models
    for layer in split.model.layers:
        layer.feed_forward.shared_expert.register_forward_hook(lambda module, inputs, output: output.clone())
    assert not wrong_gradients(whole, split)


def projections_clamped_in_place():
    for model_type, fields in (("olmo", {}), ("olmoe", {"num_experts": 8, "num_experts_per_tok": 2})):
        whole, split = load(model_type, TP, fields | {"clip_qkv": 0.75})
        assert logits_error(whole, split) < WRONG
        show(raises("is a view and is being modified inplace", wrong_gradients, whole, split))
        for name, module in split.named_modules():
            if name.endswith(("q_proj", "k_proj", "v_proj")):
                module.register_forward_hook(lambda module, inputs, output: output.clone())
        assert not wrong_gradients(whole, split)
