"""Faults of `from_pretrained` on a split model. Each checkpoint here loads rightly into a whole one."""

from unittest.mock import patch

import torch
import torch.distributed as dist
from transformers import FalconH1PreTrainedModel
from two_ranks import FSDP, TP, WRONG, error, load, logits_error, raises, show, wrong_weights

_EXPERTS = {"moe_intermediate_size": 24, "num_experts_per_tok": 2, "head_dim": 8}
_SARVAM = _EXPERTS | {"n_routed_experts": 8, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_BAILING = _EXPERTS | {
    "num_key_value_heads": 8,
    "kv_lora_rank": 20,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
    "num_local_experts": 8,
    "n_group": 1,
    "topk_group": 1,
    "mlp_layer_types": ["dense", "sparse"],
}
_KIMI = _BAILING | {"linear_head_dim": 8, "linear_num_heads": 4}
_FALCON_H1 = {"mamba_d_ssm": 128, "mamba_n_heads": 8, "mamba_d_state": 12, "mamba_chunk_size": 4}
_INKLING2_LOOP = _EXPERTS | {
    "unpadded_vocab_size": 96,
    "swa_num_attention_heads": 8,
    "swa_num_key_value_heads": 4,
    "swa_head_dim": 8,
    "rel_extent": 4,
    "n_routed_experts": 8,
    "loop_gate_rank": 12,
    "num_hidden_layers": 4,
    "layer_types": ["hybrid_sliding", "hybrid"] * 2,
    "n_layers_per_attn_res_block": 2,
    "loop_layer_index_start": 2,
    "loop_layer_index_end": 4,
    "loop_num_passes": 2,
}


def sharded_before_chunk():
    for mesh in (TP, FSDP):
        models = load("hrm_text", mesh, {"head_dim": 8, "L_cycles": 2})
        wrong = {name.split(".")[-2] for name in wrong_weights(*models)}
        show(mesh, sorted(wrong), f"logits off by {logits_error(*models):.2g}")
        assert wrong == {"gate_proj", "up_proj", "q_proj", "k_proj", "v_proj"}


def sharded_before_concatenate():
    hybrid = {"layer_types": ["linear_attention", "full_attention"]}
    for model_type, fields in (("olmo_hybrid", {}), ("kimi_linear", _KIMI), ("bailing_hybrid", _BAILING)):
        models = load(model_type, FSDP, hybrid | fields)
        wrong = wrong_weights(*models)
        show(model_type, wrong, f"logits off by {logits_error(*models):.2g}")
        assert [name.split(".")[-2] for name in wrong] == ["conv1d"]


def sharded_before_split():
    for mesh in (TP, FSDP):
        with patch.object(torch, "split", wraps=torch.split) as split:
            show(mesh, raises("automatic conversion of the weights", load, "sarvam_moe", mesh, _SARVAM))
        fused, sizes = split.call_args.args
        show(f"Split got {len(fused)} rows, to be cut into {sizes}")
        assert 2 * len(fused) == sum(sizes)


def query_taken_for_an_expert():
    # Rank 0 gets the whole of both tensors, and rank 1 neither.
    complaint = ("ignore_mismatched_sizes", "automatic conversion of the weights")[dist.get_rank()]
    show(raises(complaint, load, "inkling2_loop_text", FSDP, _INKLING2_LOOP))


def buffer_left_uninitialised():
    whole, split = load("falcon_h1", FSDP, _FALCON_H1)
    buffer = "model.layers.0.mamba.mup_vector"
    size = error(split.get_buffer(buffer), whole.get_buffer(buffer))
    show(f"{buffer} off by {size:.2g}; {type(split).__name__}.is_custom_code():", split.is_custom_code())
    assert size > WRONG
    with patch.object(FalconH1PreTrainedModel, "is_custom_code", return_value=False):
        assert logits_error(*load("falcon_h1", FSDP, _FALCON_H1)) < WRONG
