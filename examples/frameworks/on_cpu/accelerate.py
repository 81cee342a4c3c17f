"""Makes accelerate use the CPU ranks, and lets it shard there, which it does only on accelerators."""

import os

import accelerate.state
from accelerate.utils import DistributedType

os.environ.update(ACCELERATE_USE_CPU="true", MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")

_start = accelerate.state.AcceleratorState.__init__


def _start_with_fsdp(self, *args, fsdp_plugin=None, **options):
    _start(self, *args, fsdp_plugin=fsdp_plugin, **options)
    if fsdp_plugin is not None:
        self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
        accelerate.state.PartialState().distributed_type = DistributedType.FSDP
        if self.mixed_precision != "no":
            fsdp_plugin.set_mixed_precision(self.mixed_precision)


accelerate.state.AcceleratorState.__init__ = _start_with_fsdp
