from functools import partial
from unittest import mock

import accelerate_port
from accelerate_port import Accelerate, FullyShardedDataParallelPlugin


class FsdpIgnoresANorm(Accelerate):
    def __init__(self):
        super().__init__("fsdp")

    def build(self, model, mesh, optimizer):
        plugin = partial(
            FullyShardedDataParallelPlugin, ignored_modules=[model.model.layers[1].input_layernorm]
        )
        with mock.patch.object(accelerate_port, "FullyShardedDataParallelPlugin", plugin):
            return super().build(model, mesh, optimizer)
