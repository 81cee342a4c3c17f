"""The small value of a config field, by its name."""

import functools
import re

VOCABULARY = 96
WINDOW = 5
EXPERT_COUNT = r"(n|num|moe_num)_(local_|routed_)?experts"
EXPERTS_PER_TOKEN = r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts"
EXPERT_GROUPS = r"n_group|num_expert_group"
EXPERT_WIDTH = r"moe_intermediate_size|expert_ffn_hidden_size"
MLP_WIDTH = r"intermediate_size|n_inner|d_ff|dff|(\w+_)?ffn_dim|ffn_hidden_size"
DEPTH = r"num_hidden_layers|n_layers?|num_layers|(de|en)coder_layers|num_blocks|depth"

# The first match counts. Widths are unlike, so that no mix-up of two goes unseen, and 2 and 4 divide them.
_SMALL = {
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"hidden_size|n_embd|d_model|emb_dim|embed_dim|embedding_(size|dim)": 64,
    r"(swa_)?num_attention_heads|n_heads?|num_heads|(de|en)coder_attention_heads": 8,
    r"(swa_)?num_key_value_heads|num_kv_heads|kv_n_heads": 4,
    r"(swa_)?head_dim|kv_channels|dim_head": 8,
    r"rotary_dim": 4,
    MLP_WIDTH: 80,
    r"(prefix_)?dense_intermediate_size|intermediate_size_mlp|mlp_only_intermediate_size": 88,
    # Experts
    EXPERT_COUNT: 8,
    EXPERTS_PER_TOKEN: 2,
    EXPERT_GROUPS: 2,
    EXPERT_WIDTH: 24,
    r"topk_group|(n|num|moe_num)_shared_experts": 1,
    r"\w*shared_\w*intermediate_size": 40,
    r"zero_expert_num": 4,
    r"moe_latent_size": 48,
    # Latent attention
    r"q_lora_rank": 36,
    r"kv_lora_rank": 20,
    r"qk_rope_head_dim": 4,
    r"qk_nope_head_dim": 8,
    r"v_head_dim": 16,
    r"o_groups": 4,
    r"\w+_rank|hc_lowrank": 12,
    # Sparse attention. It must leave out some of a short sequence.
    r"index(er)?_n_heads": 4,
    r"indexer_kv_heads": 1,
    r"index(er)?_head_dim": 16,
    r"index_topk|indexer_budget": 4,
    r"index_topk_blocks|index_block_size|index_compression|indexer_compress_ratio": 2,
    # Linear attention and state spaces. Mamba's heads fill twice the hidden size.
    r"linear_num_(key_)?heads": 4,
    r"linear_num_value_heads": 8,
    r"linear_(key_)?head_dim": 8,
    r"linear_value_head_dim": 12,
    r"mamba_(n|num)_heads|n_mamba_heads": 8,
    r"mamba_d_head|mamba_head_?dim": 16,
    r"mamba_d_ssm": 128,
    r"mamba_d_state|(ssm_)?state_size": 12,
    r"(mamba_)?n_?groups": 4,
    # Spans of the sequence
    r"sliding_window(_size)?|(keep_|attention_)?window_size|attention_chunk_size": WINDOW,
    r"(mamba_)?chunk_size|block_size": 4,
    r"rel_extent|floor_scale|log_scaling_n_floor": 4,
    r"n_positions|n_ctx|max_seq_len|context_length": 128,
    # Embeddings beside the main one
    r"hidden_size_per_layer_input": 28,
    r"ngram_vocab_size_base": 48,
    r"make_ngram_vocab_size_divisible_by|split_ngram_parts|heads_per_ngram|block_multiple_of": 4,
    # Divisors that stand for a width. Large ones would make attention or the logits nearly uniform.
    r"query_pre_attn_scalar": 12,
    r"dim_model_base": 48,
    # Repeats that only cost time
    r"hc_sinkhorn_iters": 3,
}


@functools.cache
def small_value(name: str) -> int | None:
    return next((value for pattern, value in _SMALL.items() if re.fullmatch(pattern, name)), None)
