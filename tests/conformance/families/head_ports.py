"""Ports for models with an encoder: correct ones, and others that are each one mistake away."""

from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers.models.t5.modeling_t5 import T5Attention

from conformance import Port


class Sharded(Port):
    """FSDP2, for any model."""

    def build(self, model, mesh):
        return fully_shard(model, mesh=mesh["fsdp"], reshard_after_forward=False)

    def generate(self, model, **arguments):
        model.unshard()  # an encoder runs outside the model's own call
        return model.generate(**arguments)


class Forgets(Sharded):
    argument = ""

    def build(self, model, mesh):
        def forget(module, args, kwargs):
            return args, kwargs | {self.argument: None}

        model.register_forward_pre_hook(forget, with_kwargs=True)
        return super().build(model, mesh)


class DropsTheEncoderMask(Forgets):
    argument = "attention_mask"


class DropsTheDecoderMask(Forgets):
    argument = "decoder_attention_mask"


class DropsTheTokenTypes(Forgets):
    argument = "token_type_ids"


class ShiftsTheLabels(Sharded):
    """As for a causal LM."""

    def call(self, model, **inputs):
        if "labels" in inputs:
            inputs["labels"] = inputs["labels"].roll(-1, -1)
        return model(**inputs)


class KeepsTheLastEncoding(Sharded):
    """Its cross-attention cache outlives a call of `generate`."""

    def generate(self, model, **arguments):
        model.unshard()
        model.encoded = getattr(model, "encoded", None) or model.get_encoder()(arguments["input_features"])
        rows = model.encoded.last_hidden_state[: len(arguments["input_features"])]
        return model.generate(**arguments, encoder_outputs=type(model.encoded)(last_hidden_state=rows))


class HeadsOfT5(Port):
    """Each tp rank has some heads of every attention, and their columns of the relative-position bias."""

    def build(self, model, mesh):
        tp = mesh["tp"]
        for name, module in list(model.named_modules()):
            if isinstance(module, T5Attention):
                module.n_heads //= tp.size()
                parallelize_module(module, tp, {each: ColwiseParallel() for each in "qkv"})
                self.split_output(name, module, tp)
                if module.has_relative_attention_bias:
                    self.split_bias(module, tp)
        return model

    def split_output(self, name, attention, tp):
        parallelize_module(attention.o, tp, RowwiseParallel())

    def split_bias(self, attention, tp):
        parallelize_module(attention.relative_attention_bias, tp, ColwiseParallel())


class NoSumInCrossAttention(HeadsOfT5):
    def split_output(self, name, attention, tp):
        if not name.endswith("EncDecAttention"):
            return super().split_output(name, attention, tp)
        own = attention.o.weight.detach().chunk(tp.size(), 1)[tp.get_local_rank()]
        attention.o.weight = nn.Parameter(own.clone())
        return None


class BiasOfTheFirstHeads(HeadsOfT5):
    """The table stays whole, and every rank reads as many heads as it has."""

    def split_bias(self, attention, tp):
        table = attention.relative_attention_bias
        table.register_forward_hook(lambda module, args, bias: bias[..., : attention.n_heads])
