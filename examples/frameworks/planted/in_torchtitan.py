from unittest import mock

from torchtitan_port import Llama

from torchtitan.models.llama3 import Llama3StateDictAdapter
from torchtitan.models.llama3.infra import parallelize


class LeavesANormOutOfThePlan(Llama):
    def build(self, hf, mesh):
        apply = parallelize.parallelize_module

        def apply_without_it(module, device_mesh, parallelize_plan):
            parallelize_plan.pop("ffn_norm", None)
            return apply(module, device_mesh, parallelize_plan)

        with mock.patch.object(parallelize, "parallelize_module", apply_without_it):
            return super().build(hf, mesh)


class ConvertsWithoutThePermutation(Llama):
    def build(self, hf, mesh):
        with mock.patch.object(Llama3StateDictAdapter, "_reverse_permute", lambda _, weight, *sizes: weight):
            return super().build(hf, mesh)
