from megatron_port import Megatron

from megatron_conversion import load


class SkipsASum(Megatron):
    def build(self, hf, mesh, optimizer):
        model = super().build(hf, mesh, optimizer)
        model.module.decoder.layers[1].mlp.linear_fc2.explicit_expert_comm = True  # as if another did the sum
        return model


class SkipsAGradientSum(Megatron):
    def build(self, hf, mesh, optimizer):
        model = super().build(hf, mesh, optimizer)
        model.module.decoder.layers[1].self_attention.linear_qkv.disable_grad_reduce = True
        model.module.decoder.layers[1].self_attention.linear_qkv.allreduce_dgrad = False
        return model


class CutsGateAndUpAtTheMiddle(Megatron):
    def build(self, hf, mesh, optimizer):
        model = super().build(hf, mesh, optimizer)
        for layer, source in zip(model.module.decoder.layers, hf.model.layers, strict=True):
            load(layer.mlp.linear_fc1, source.mlp.gate_proj, source.mlp.up_proj)
        return model
