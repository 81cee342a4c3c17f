import on_cpu.deepspeed  # noqa: F401
import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad

import conformance


class Zero(conformance.Port):
    axes, declines = ("fsdp",), ("float64",)

    def __init__(self, stage, mixed_precision=False):
        self.stage, self.mixed_precision = stage, mixed_precision

    def build(self, model, mesh, optimizer):
        config = {
            "zero_optimization": {"stage": self.stage, "reduce_bucket_size": 20_000},
            "bf16": {"enabled": self.mixed_precision or model.dtype == torch.bfloat16},
            "gradient_clipping": optimizer.max_norm or 0,
            "train_micro_batch_size_per_gpu": 1,
            "zero_allow_untested_optimizer": True,
        }
        return deepspeed.initialize(None, model, optimizer.sgd(model.parameters()), config=config)[0]

    def weights(self, engine):  # a frozen one has no master copy
        frozen = {name: getattr(p, "ds_tensor", p) for name, p in engine.named_parameters()}
        return frozen | {name: safe_get_full_fp32_param(p) for name, p in trainable(engine)}

    def gradients(self, engine):
        return {name: safe_get_full_grad(p) for name, p in trainable(engine)}

    def backward(self, engine, loss, is_last):
        engine.set_gradient_accumulation_boundary(is_last)
        engine.backward(loss)

    def optimizer_step(self, engine):
        engine.step()
        return engine.get_global_grad_norm()

    def save(self, engine, optimizer, folder):
        engine.save_checkpoint(folder)

    def load(self, engine, optimizer, folder):
        engine.load_checkpoint(folder)


def trainable(engine):
    return [(name, p) for name, p in engine.named_parameters() if p.requires_grad]


zero1, zero2, zero3, zero2_mixed = Zero(1), Zero(2), Zero(3), Zero(2, mixed_precision=True)
