from dataclasses import replace

from deepspeed_port import Zero


class LeavesAWeightOutOfItsPartitions(Zero):
    def __init__(self):
        super().__init__(stage=2)

    def build(self, model, mesh, optimizer):
        norm = model.model.layers[1].input_layernorm.weight
        norm.requires_grad = False  # DeepSpeed partitions and reduces only what is trainable now
        engine = super().build(model, mesh, optimizer)
        norm.requires_grad = True
        return engine

    def weights(self, engine):
        return dict(engine.named_parameters())


class HasALearningRateOfZero(Zero):
    def __init__(self):
        super().__init__(stage=3)

    def build(self, model, mesh, optimizer):
        return super().build(model, mesh, replace(optimizer, learning_rate=0))
