"""Data parallelism for a model with a vision tower: correct, then with the tower spoiled."""

import torch
import torch.distributed as dist

from conformance import Port


class Replicas(Port):
    axes = ("dp",)

    def build(self, model, mesh):
        self.replicas = mesh.get_group("dp")
        return model

    def sync_gradients(self, model):
        for parameter in self.synced(model):
            # A rank with no image has no gradient for the tower.
            total = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            dist.all_reduce(total, group=self.replicas)
            parameter.grad = total / self.replicas.size()

    def synced(self, model):
        return [parameter for parameter in model.parameters() if parameter.requires_grad]


class TowerGivesNan(Replicas):
    def build(self, model, mesh):
        norm = model.model.vision_tower.post_layernorm
        plain_forward = norm.forward
        norm.forward = lambda hidden: plain_forward(hidden) * torch.nan
        return super().build(model, mesh)


class TowerIsNotReduced(Replicas):
    def synced(self, model):
        return [parameter for name, parameter in model.named_parameters() if "vision_tower" not in name]


class LosesTheImageMarks(Replicas):
    """Without them, an image's tokens no longer see those after them."""

    def build(self, model, mesh):
        def forget(module, args, kwargs):
            return args, kwargs | {"token_type_ids": None}

        model.register_forward_pre_hook(forget, with_kwargs=True)
        return super().build(model, mesh)
