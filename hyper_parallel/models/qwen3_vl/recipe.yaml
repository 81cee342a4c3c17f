version: 1
encoder: hyper_parallel.models.qwen3_vl.adapter.ENCODER
plan_overrides:
  - {match: "*embed_tokens", when: tp, style: embedding}
  - {match: "*layers.*.self_attn", when: tp, style: attention, shared: [q_norm, k_norm]}
  - {match: "*layers.*.mlp", when: tp, style: mlp}
  - {match: lm_head, when: tp, style: head, optional: true}
  - match: "*visual.blocks.*.attn"
    when: encoder_cp
    optional: true
    replace_module: {_target_: hyper_parallel.components.split_image_attention}
