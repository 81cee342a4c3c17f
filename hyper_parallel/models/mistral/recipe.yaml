version: 1
plan_overrides:
  - {match: "*embed_tokens", when: tp, style: embedding}
  - {match: "*layers.*.self_attn", when: tp, style: attention}
  - {match: "*layers.*.mlp", when: tp, style: mlp}
  - {match: lm_head, when: tp, style: head, optional: true}
