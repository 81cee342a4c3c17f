# For llama, mistral, qwen2 and qwen3: fused projections and torch's RMSNorm, in the place of transformers' modules.
version: 1
plan_overrides:
  - {match: "*embed_tokens", when: tp, style: embedding}
  - match: "*layers.*.self_attn"
    style: attention
    shared: [q_norm, k_norm]
    replace_module: {_target_: hyper_parallel.components.fused_qkv_attention}
  - match: "*layers.*.mlp"
    style: mlp
    replace_module: {_target_: hyper_parallel.components.fused_gate_up_mlp}
  - match: "*norm"
    replace_module: {_target_: hyper_parallel.components.rms_norm}
  - {match: lm_head, when: tp, style: head, optional: true}
