"""Factories and compute functions as a user would write them."""

import copy
import math

from torch import nn

from hyper_parallel import module_replacement


class Scaled(nn.Module):
    def __init__(self, module, factor=1.0, label=""):
        super().__init__()
        self.inner, self.factor, self.label = module, factor, label

    def forward(self, hidden):
        return self.inner(hidden) * self.factor


@module_replacement(only_rearranges=True)
def scaled(module, module_fqn, context, factor=1.0, label=""):
    return Scaled(module=module, factor=factor, label=label)


LABEL = "a constant"


@module_replacement(only_rearranges=True)
def computed(module, module_fqn, context, squared=1):
    root = math.sqrt(squared)
    return Scaled(module=module, factor=float(root), label=LABEL)


@module_replacement
def with_an_object_default(module, module_fqn, context, label=Ellipsis):
    return Scaled(module=module, label=label)


def _closure(label):
    @module_replacement
    def factory(module, module_fqn, context):
        return Scaled(module=module, label=label)

    return factory


labelled_by_closure = _closure("enclosed")


@module_replacement
def labelled_by_place(module, module_fqn, context):
    return Scaled(module=module, label=f"{module_fqn} on {context.sizes['tp']}")


@module_replacement
def scaled_copy(module, module_fqn, context):
    made = Scaled(copy.deepcopy(module))
    made.label = "a copy"
    return made


@module_replacement
def nothing(module, module_fqn, context):
    return None


def unmarked(module, module_fqn, context):
    return module


def gated_product(module, hidden, *, factor):
    return module.down_proj(module.act_fn(module.gate_proj(hidden)) * module.up_proj(hidden) * factor)


def past_the_output(module, hidden):
    return module.up_proj(hidden) @ module.down_proj.weight.to_local().T
