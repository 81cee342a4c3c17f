import on_cpu.torchtitan  # noqa: F401
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torchtitan import config, distributed
from torchtitan.models import llama3, moe, qwen3
from transformers.core_model_loading import revert_weight_conversion as as_saved

from conformance import Port, axis_sizes


def spec_and_args(c, is_moe):
    shared = dict(dim=c.hidden_size, n_layers=c.num_hidden_layers, n_heads=c.num_attention_heads)
    shared |= dict(n_kv_heads=c.num_key_value_heads, vocab_size=c.vocab_size, norm_eps=c.rms_norm_eps)
    shared |= dict(rope_theta=c.rope_parameters["rope_theta"], max_seq_len=64)
    if c.model_type == "llama":  # which rounds its MLP's width up to a multiple, and always scales its rope
        args = llama3.TransformerModelArgs(**shared, multiple_of=c.intermediate_size, ffn_dim_multiplier=0.1)
        args.rope_scaling_args.scaling_factor = c.rope_parameters.get("factor", 1)
        return llama3.get_train_spec(), args
    args = qwen3.Qwen3ModelArgs(**shared, enable_weight_tying=c.tie_word_embeddings, moe_enabled=is_moe)
    args.head_dim, args.hidden_dim = getattr(c, "head_dim", args.dim // args.n_heads), c.intermediate_size
    if is_moe:
        args.moe_args = moe.MoEArgs(c.num_experts, 0, "softmax", c.norm_topk_prob, score_before_experts=False)
        args.moe_inter_dim, args.moe_args.top_k = c.moe_intermediate_size, c.num_experts_per_tok
    return qwen3.get_train_spec(), args


class Torchtitan(Port):
    axes, takes_tokens = ("fsdp", "tp", "ep"), True
    declines = ("float64", "bfloat16", "dropout", "uneven_splits", "frozen_weights", "pad_token_id")
    declines += ("attention_bias", "use_sliding_window", "mlp_only_layers", "rope_parameters+rms_norm_eps")

    def build(self, hf, mesh, ep=1):
        (spec, args), size = spec_and_args(hf.config, "moe" in hf.config.model_type), axis_sizes(mesh)
        self.dims = distributed.ParallelDims(1, size["fsdp"], 1, size["tp"], 1, ep, 1, mesh.size())
        training = config.Training(mixed_precision_param="bfloat16" if self.mixed_precision else "float32")
        model = spec.parallelize_fn(spec.model_cls(args), self.dims, config.JobConfig(training=training))
        torch.no_grad()(model.init_weights)()
        weights = spec.state_dict_adapter(args, None).from_hf(as_saved(type(hf)(hf.config), hf.state_dict()))
        set_model_state_dict(model, weights, options=StateDictOptions(full_state_dict=True, strict=False))
        return model

    def backward(self, model, loss, is_last):
        (loss / self.dims.dp_shard).backward()  # torchtitan sums the replicas' gradients

    def clip_gradients(self, model, max_norm):
        return distributed.utils.clip_grad_norm_(model.parameters(), max_norm, ep_enabled=self.dims.ep > 1)


class Llama(Torchtitan):
    declines = (*Torchtitan.declines, "tie_word_embeddings", "head_dim", "mlp_bias")
