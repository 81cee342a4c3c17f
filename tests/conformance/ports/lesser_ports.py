"""Ports that lack a feature, or offer it in their own way. None of them declares that."""

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import conformance
from conformance.importing import load_object
from tests.running import port

ForeignLlama = load_object(port("foreign_tree:ForeignLlama"))
ManualDP = load_object(port("data_parallel:ManualDP"))
ManualTP = load_object(port("manual_tp:ManualTP"))
OwnEngine = load_object(port("own_engine:OwnEngine"))
sum_backward = load_object(port("autograd_collectives:sum_backward"))


class IgnoresTheMask(ManualDP):
    def call(self, model, attention_mask=None, **inputs):
        return model(**inputs)


class IgnoresPositions(ManualDP):
    def call(self, model, position_ids=None, **inputs):
        return model(**inputs)


class IgnoresLabels(ManualDP):
    def call(self, model, labels=None, **inputs):
        return model(**inputs)


class HasNoAuxiliaryLoss(ManualDP):
    def call(self, model, output_router_logits=False, **inputs):
        return model(**inputs)


class CannotGenerate(ManualDP):
    def generate(self, model, **arguments):
        raise RuntimeError("this is for training")


class HasNoBeams(ManualDP):
    def generate(self, model, num_beams, **arguments):
        return model.generate(**arguments)


class DropsTheBiases(ManualDP):
    def build(self, model, mesh):
        for layer in model.model.layers:
            layer.self_attn.o_proj.bias = None
        return super().build(model, mesh)


class TakesTokens(ForeignLlama):
    takes_tokens = False


class SplitsTheVocabulary(ForeignLlama):
    split_logits = None


class ReversesTheVocabulary(ForeignLlama):
    def build(self, model, mesh):
        model.lm_head.weight.data = model.lm_head.weight.roll(model.config.vocab_size // 2, 0)
        return super().build(model, mesh)


class SplitsTheSequence(ManualTP):
    def call(self, model, **inputs):
        logits = sum_backward(model(**inputs).logits, self.group)
        return logits.tensor_split(self.size, 1)[self.rank]

    declines = ("labels",)


class ComputesInBfloat16(conformance.Port):
    def build(self, model, mesh):
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        return fully_shard(model, mesh=mesh, mp_policy=policy)


class HidesItsWeights(OwnEngine):
    weights = conformance.Port.weights


class HidesItsGradients(ManualDP):
    def sync_gradients(self, model):
        model.zero_grad()


class HasNoStep(OwnEngine):
    optimizer_step = conformance.Port.optimizer_step

    def build(self, model, mesh):
        return super().build(model, mesh, conformance.OptimizerSettings())


class GivesGradientsOtherNames(OwnEngine):
    def gradients(self, engine):
        return {name.removeprefix("module."): each for name, each in super().gradients(engine).items()}


class CrashesInItsOwnModule(ForeignLlama):
    def build(self, model, mesh):
        model = super().build(model, mesh)
        model.blocks[1].ffn.w2 = nn.Linear(3, 3)
        return model


def declaring(kind, **attributes):
    return type(kind.__name__, (kind,), attributes)


no_left_padding = declaring(IgnoresTheMask, declines=["left_padding"])
no_packed_rows = declaring(IgnoresPositions, declines=["packed_rows"])
no_labels = declaring(IgnoresLabels, declines=["labels"])
no_auxiliary_loss = declaring(HasNoAuxiliaryLoss, declines=["auxiliary_loss"])
no_generation = declaring(CannotGenerate, declines=["generation"])
no_beam_search = declaring(HasNoBeams, declines=["beam_search"])
no_attention_bias = declaring(DropsTheBiases, declines=["attention_bias"])
by_sequence = declaring(SplitsTheSequence, split_logits={"tp": "sequence"})
mixed = declaring(ComputesInBfloat16, mixed_precision=True)
overwrites_with_one_kind_of_batch = declaring(
    load_object(port("own_engine:StepsOnTheLastBatchAlone")),
    declines=["left_padding", "right_padding", "packed_rows"],
)
misspelt = declaring(ManualDP, declines=["left_pading"])
