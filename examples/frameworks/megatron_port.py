import on_cpu.megatron  # noqa: F401
from megatron.core import distributed, mpu, pipeline_parallel
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import SGDOptimizerConfig, get_megatron_optimizer
from megatron_conversion import converted

import conformance


def run_schedule(model, tokens, finishers, **options):
    jobs = zip(tokens, finishers, strict=True)

    def step(_, stage):
        ids, finish = next(jobs)
        return stage(ids, None, None), finish

    options |= dict(num_microbatches=len(tokens), data_iterator=None, seq_length=0, micro_batch_size=0)
    return pipeline_parallel.get_forward_backward_func()(forward_step_func=step, model=model, **options)


class Megatron(conformance.Port):
    axes, takes_tokens, split_logits = ("pp", "tp", "sp"), True, {"tp": "vocabulary"}
    declines = ("float64", "dropout", "uneven_splits", "frozen_weights", "attention_bias", "mlp_bias")
    declines += ("pad_token_id", "rope_parameters+rms_norm_eps", "use_sliding_window")

    def build(self, hf, mesh, optimizer, sp=False):
        mpu.destroy_model_parallel()
        mpu.initialize_model_parallel(*map(conformance.axis_sizes(mesh).get, ("tp", "pp")))
        gpt = converted(hf, sequence_parallel=sp, finalize_model_grads_func=distributed.finalize_model_grads)
        ddp = distributed.DistributedDataParallel(gpt.config, DistributedDataParallelConfig(), gpt)
        sgd = SGDOptimizerConfig(lr=optimizer.learning_rate, sgd_momentum=optimizer.momentum, weight_decay=0)
        sgd.clip_grad = optimizer.max_norm or 0
        self.optimizer = get_megatron_optimizer(sgd, [ddp])
        return ddp

    def call(self, model, input_ids):
        only_logits = dict(forward_only=True, collect_non_loss_data=True)
        return next(iter(run_schedule(model, [input_ids], [lambda logits, **_: logits], **only_logits)), None)

    def train_step(self, model, batches):  # the schedule takes the mean of the batches' losses
        losses = [lambda logits, batch=batch: (batch.loss(logits) * len(batches), {}) for batch in batches]
        run_schedule(model, [batch.inputs["input_ids"] for batch in batches], losses)

    def gradients(self, model):
        return {name: parameter.main_grad for name, parameter in model.named_parameters()}

    def optimizer_step(self, model):
        _, norm, _ = self.optimizer.step()
        model.zero_grad_buffer()
        self.optimizer.zero_grad()
        return norm
