# For mixtral and qwen3_moe: fused attention, and experts that run on tokens sorted by expert.
version: 1
plan_overrides:
  - {match: "*embed_tokens", when: tp, style: embedding}
  - match: "*layers.*.self_attn"
    style: attention
    shared: [q_norm, k_norm]
    replace_module: {_target_: hyper_parallel.components.fused_qkv_attention}
  - {match: "*layers.*.mlp", when: tp, style: moe}
  - match: "*layers.*.mlp.experts"
    replace_module: {_target_: hyper_parallel.components.batched_experts}
  - {match: lm_head, when: tp, style: head, optional: true}
