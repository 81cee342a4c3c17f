import on_cpu.accelerate  # noqa: F401
from accelerate import Accelerator, FullyShardedDataParallelPlugin

import conformance


class Accelerate(conformance.Port):
    def __init__(self, axis, mixed_precision=False):
        self.axes, self.mixed_precision = [axis], mixed_precision

    def build(self, model, mesh, optimizer):
        fsdp = None
        if "fsdp" in self.axes:
            fsdp = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
        self.accelerator = Accelerator(
            mixed_precision="bf16" if self.mixed_precision else "no", fsdp_plugin=fsdp
        )
        model, self.optimizer = self.accelerator.prepare(model, optimizer.sgd(model.parameters()))
        self.max_norm = optimizer.max_norm or float("inf")
        return model

    def backward(self, model, loss, is_last):
        self.accelerator.backward(loss)

    def optimizer_step(self, model):
        norm = self.accelerator.clip_grad_norm_(model.parameters(), self.max_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def generate(self, model, **arguments):
        return self.accelerator.unwrap_model(model).generate(**arguments, synced_gpus=True)

    def save(self, model, optimizer, folder):
        self.accelerator.save_state(folder)

    def load(self, model, optimizer, folder):
        self.accelerator.load_state(folder)


ddp, fsdp2, fsdp2_mixed = Accelerate("dp"), Accelerate("fsdp"), Accelerate("fsdp", mixed_precision=True)
