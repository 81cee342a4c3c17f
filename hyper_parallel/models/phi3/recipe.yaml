version: 1
plan_overrides:
  - {match: "*embed_tokens", when: tp, style: embedding}
  # Its own attention cuts the fused projection by the whole model's head counts.
  - match: "*layers.*.self_attn"
    when: tp
    style: attention
    replace_module: {_target_: hyper_parallel.components.fused_qkv_attention}
  - {match: "*layers.*.mlp", when: tp, style: mlp}
  - {match: lm_head, when: tp, style: head, optional: true}
