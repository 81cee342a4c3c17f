version: 1
encoder: hyper_parallel.models.qwen3_vl.adapter.ENCODER
plan_overrides:
  - {match: "*embed_tokens", when: tp, style: embedding}
  - match: "*layers.*.linear_attn"
    when: tp
    optional: true
    style: heads
    query_heads: num_v_heads
    key_heads: num_k_heads
    by_query: [value_dim, in_proj_z, in_proj_b, in_proj_a, dt_bias, A_log]
    by_key: [key_dim]
    fused: {in_proj_qkv: [key_dim, key_dim, value_dim], conv1d: [key_dim, key_dim, value_dim]}
    output: out_proj
    shared: [norm]
  - {match: "*layers.*.self_attn", when: tp, optional: true, style: attention, gated: true, shared: [q_norm, k_norm]}
  - {match: "*layers.*.mlp", when: tp, style: moe}
  - {match: lm_head, when: tp, style: head, optional: true}
  - match: "*visual.blocks.*.attn"
    when: encoder_cp
    optional: true
    replace_module: {_target_: hyper_parallel.components.split_image_attention}
