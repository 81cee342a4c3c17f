"""What the generic rules can't know about a config. Applied after them, by the config's `model_type`."""

from conformance.families.discovery.config_fields import Values

SPECIAL_CASES: dict[str, Values] = {
    # The default config lacks one of the model's kinds of layer.
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    # The default config doesn't run.
    "cohere_compass_text": {
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": None,
        },
    },
    "dbrx": {"attn_config.rope_theta": 1e4, "attn_config.clip_qkv": 8.0, "ffn_config.hidden_size": 64},
    "dots1": {"n_shared_experts": 1, "first_k_dense_replace": 1},
    # Fields that count or name layers.
    "dory": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "n_input_layers": 1,
        "n_output_layers": 1,
        "initializer_range": 1.0,  # the model divides its learned scales by it, and ours are near 1
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "max_position_embeddings": 128},
    "hrm_text": {"L_cycles": 2},
    "inkling2_text": {"n_layers_per_attn_res_block": 1},
    "inkling2_loop_text": {
        "num_hidden_layers": 4,
        "layer_types": ["hybrid_sliding", "hybrid"] * 2,
        "n_layers_per_attn_res_block": 2,
        "loop_layer_index_start": 2,
        "loop_layer_index_end": 4,
        "loop_num_passes": 2,
    },
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "kolibri1_1": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "indexed_attention", "indexed_attention"],
        "index_layers": [1],
        "kv_source_layers": [0, 1, 1],
        "head_dim": 16,
        "index_num_heads": 2,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 1,
        "index_pool_size": 6,
    },
    # Sizes outside the declared fields, or inside a mapping.
    "deepseek_v4": {
        "head_dim": 16,
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4},
    },
    "dots3_note_text": {
        "head_dim": 12,
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
        "swa_q_lora_rank": 36,
        "swa_kv_lora_rank": 28,
        "swa_head_dim": 16,
        "swa_qk_nope_head_dim": 12,
        "swa_v_head_dim": 8,
    },
    "gemma4_text": {"global_head_dim": 16},
    "gemma4_unified_text": {"global_head_dim": 16},
    # Sizes that must agree with others.
    "longcat_flash": {"head_dim": 4},
    "mamba2": {"head_dim": 16},
    "phi4_multimodal_audio": {
        "ext_pw_out_channel": 64,
        "depthwise_separable_out_channel": 64,
        "nemo_conv_channels": 16,
    },
    "speecht5": {"conv_dim": [24] * 7},
    "zaya": {"num_experts_per_tok": 1},
}

# The same for `repairs`, which only the other heads use.
REPAIRS: dict[str, Values] = {
    # The default config leaves out what a checkpoint's has.
    "chameleon": {"vocabulary_map": {"<image>": 5}},
    "emu3": {"vocabulary_map": {"<image>": 5, "<|extra_200|>": 6}},
    "esm": {"vocab_size": 96, "pad_token_id": 1, "mask_token_id": 2},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "granite4_vision": {
        "downsample_rate": "1/2",
        "deepstack_layer_map": [[-1, 0]],
        "image_grid_pinpoints": [[12, 24], [24, 12]],
    },
    "moonshine_streaming": {"num_key_value_heads": 8, "encoder_config.num_key_value_heads": 8},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 11},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 11},
    "step3p5": {"sliding_window": 5},
    "xmod": {"default_language": "en_XX"},
    # Sizes that must agree with others.
    "efficientnet": {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280},
    "fun_asr_nano": {"adaptor_config.intermediate_size": 16},
    "apertus1p5": {
        "image_token_offset": 64,
        "vision_config.codebook_size": 16,
        "audio_token_offset": 80,
        "audio_config.codebook_size": 16,
    },
    "textnet": {"stem_out_channels": 16},
    "mobilebert": {"embedding_size": 32},
    "neomme": {"head_dim": 16},
}
