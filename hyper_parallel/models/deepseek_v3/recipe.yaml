version: 1
plan_overrides:
  - {match: "*embed_tokens", when: tp, style: embedding}
  - match: "*layers.*.self_attn"
    when: tp
    style: heads
    by_query: [q_proj, q_b_proj, kv_b_proj]
    shared: [q_a_proj, q_a_layernorm, kv_a_proj_with_mqa, kv_a_layernorm]
  - {match: "*layers.*.mlp", when: tp, style: moe}
  - {match: lm_head, when: tp, style: head, optional: true}
