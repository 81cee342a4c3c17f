"""Makes Megatron's GPT model from a Llama or a Qwen3. Megatron-Core has no converter of its own."""

import torch
from megatron.core import mpu
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig


def converted(hf, **options):
    c, has_head_norms = hf.config, hf.config.model_type == "qwen3"
    config = TransformerConfig(
        num_layers=c.num_hidden_layers,
        hidden_size=c.hidden_size,
        ffn_hidden_size=c.intermediate_size,
        num_attention_heads=c.num_attention_heads,
        num_query_groups=c.num_key_value_heads,
        kv_channels=c.head_dim,
        qk_layernorm=has_head_norms,
        normalization="RMSNorm",
        layernorm_epsilon=c.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0,
        attention_dropout=0,
        params_dtype=hf.dtype,
        pipeline_dtype=hf.dtype,
        use_cpu_initialization=True,
        tensor_model_parallel_size=mpu.get_tensor_model_parallel_world_size(),
        pipeline_model_parallel_size=mpu.get_pipeline_model_parallel_world_size(),
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # the default forbids variable lengths, even with no experts
        **options,
    )
    gpt = GPTModel(
        config,
        get_gpt_layer_local_spec(qk_layernorm=has_head_norms, normalization="RMSNorm"),
        c.vocab_size,
        c.max_position_embeddings,
        pre_process=mpu.is_pipeline_first_stage(),
        post_process=mpu.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=c.tie_word_embeddings,
        position_embedding_type="rope",
        rotary_base=c.rope_parameters["rope_theta"],
    )
    for layer in gpt.decoder.layers:
        load_layer(layer, hf.model.layers[layer.layer_number - 1], config)
    if gpt.pre_process:
        load(gpt.embedding.word_embeddings, hf.model.embed_tokens)
    if gpt.post_process:
        load(gpt.decoder.final_layernorm, hf.model.norm)
        if gpt.output_layer.weight is not None:
            load(gpt.output_layer, hf.lm_head)
    return gpt


def load_layer(layer, source, config):
    attention, mlp = source.self_attn, source.mlp
    qkv = attention.q_proj, attention.k_proj, attention.v_proj
    load(layer.input_layernorm, source.input_layernorm)
    load(layer.self_attention.linear_qkv, *qkv, groups=config.num_query_groups)
    load(layer.self_attention.linear_proj, attention.o_proj)
    load(layer.pre_mlp_layernorm, source.post_attention_layernorm)
    load(layer.mlp.linear_fc1, mlp.gate_proj, mlp.up_proj, groups=config.tensor_model_parallel_size)
    load(layer.mlp.linear_fc2, mlp.down_proj)
    if config.qk_layernorm:
        load(layer.self_attention.q_layernorm, attention.q_norm)
        load(layer.self_attention.k_layernorm, attention.k_norm)


def load(target, *sources, groups=1):
    """Fuses the sources' rows group by group, and takes this rank's shard."""
    weight = torch.cat([each.weight.unflatten(0, (groups, -1)) for each in sources], 1).flatten(0, 1)
    if getattr(target.weight, "tensor_model_parallel", False):
        group = mpu.get_tensor_model_parallel_group()
        weight = weight.chunk(group.size(), target.weight.partition_dim)[group.rank()]
    target.weight.data.copy_(weight)
