"""transformers' `Trainer` for a parallel model."""

import dataclasses
import functools
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hyper_parallel.distributed.checkpoint.rank_errors import from_all_ranks
from hyper_parallel.distributed.common.state import without_peft
from hyper_parallel.distributed.common.topology import DATA_AXES
from hyper_parallel.distributed.common.wrapping import changed
from hyper_parallel.distributed.split_model.compiled_layers import layers_of
from hyper_parallel.distributed.split_model.optimizer_guards import note_stage
from hyper_parallel.distributed.training.clipping import clip_grad_norm_
from hyper_parallel.distributed.training.train_step import warn_of_narrow_weights
from hyper_parallel.trainer.accelerator import MeshAccelerator
from hyper_parallel.trainer.arguments import fit_to_the_model, refuse_what_is_not_honoured
from hyper_parallel.trainer.loader import ReplicaLoader
from hyper_parallel.trainer.saving import Saving
from hyper_parallel.trainer.stepping import Stepping


class Trainer(Stepping, Saving):
    """transformers' Trainer, with its arguments, for a model that `parallelize` has split.

    Every rank makes one, and calls the same methods. `per_device_train_batch_size` is the rows of one
    data-parallel replica, and a run equals that of one process with the rows of all replicas as its batch.
    """

    _compiled: nn.Module | None = None

    @functools.wraps(transformers.Trainer.__init__, assigned=())  # type: ignore[misc]  # its signature
    def __init__(self, model: Any = None, args: Any = None, *more: Any, **options: Any) -> None:
        args = transformers.TrainingArguments("tmp_trainer") if args is None else args
        refuse_what_is_not_honoured(args)
        if hasattr(model, "_orig_mod"):  # transformers would read the columns and labels from its signature
            raise ValueError(
                "model is torch.compile's wrapper; pass the model itself, and torch_compile=True"
            )
        if model is not None:
            fit_to_the_model(args, model)
        super().__init__(model, args, *more, **options)
        self._wrap_steps()
        if self.label_smoother is not None and _is_a_causal_lm(self.model):
            smoother: Any = functools.partial(self.label_smoother, shift_labels=True)
            self.label_smoother = smoother

    def call_model_init(self, trial: Any = None) -> nn.Module:
        model = super().call_model_init(trial)
        devices = self.args.distributed_state
        fit_to_the_model(self.args, model)
        if self.args.distributed_state is not devices:
            self.create_accelerator_and_postprocess()
        return model

    @property
    def is_distributed_loading_by_transformers(self) -> bool:
        """The model's own attribute raises when it is tested, to stop transformers' Trainer."""
        return False

    @is_distributed_loading_by_transformers.setter
    def is_distributed_loading_by_transformers(self, value: Any) -> None:
        pass

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self.accelerator = MeshAccelerator(lambda: self.model, **self._accelerator_options)
        self.gather_function = functools.partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        self._accelerator_options = super()._build_accelerator_args(**kwargs)
        return self._accelerator_options

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """`parallelize` has placed it."""

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> nn.Module:
        """Layers are compiled in place, since a pipeline's schedule would bypass a compiled wrapper."""
        if self.args.torch_compile and self._compiled is not model:
            for layer in layers_of(model):
                layer.compile(backend=self.args.torch_compile_backend, mode=self.args.torch_compile_mode)
            self._compiled = model
        return model

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        model = self.model if model is None else model
        warn_of_narrow_weights(model)
        if self.optimizer is None:
            self._create_with_two_groups(model)
        note_stage(self._bare_optimizer, model)
        assert self.optimizer
        return self.optimizer

    def _create_with_two_groups(self, model: Any) -> None:
        """A checkpoint needs the same groups on every mesh, and transformers would divide them by mesh."""
        kind, options = self.optimizer_cls_and_kwargs or self.get_optimizer_cls_and_kwargs(self.args, model)
        decaying = set(self.get_decay_parameter_names(model))
        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        groups = [
            {
                "params": [each for name, each in trained.items() if (name in decaying) == decays],
                "weight_decay": rate,
            }
            for decays, rate in ((True, self.args.weight_decay), (False, 0.0))
        ]
        with changed(self, "optimizer_cls_and_kwargs", (kind, {"params": groups, **options})):
            super().create_optimizer(model)

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        self.accelerator.unscale_gradients()
        return clip_grad_norm_(model, self.args.max_grad_norm)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Tensor:
        return self.accelerator.clip_grad_norm_(model, torch.inf) if grad_norm is None else grad_norm

    def get_total_train_batch_size(self, args: Any) -> int:
        replicas = self._parallel.topology.size(*DATA_AXES)
        return self._train_batch_size * args.gradient_accumulation_steps * replicas

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, ReplicaLoader):
            return dataloader.without_the_first(num_batches)
        return super().get_resumed_dataloader(dataloader, num_batches)

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        """This rank's part, since the Trainer adds up those of all ranks."""
        return super().floating_point_ops(inputs) // self._parallel.topology.size("cp", "tp")

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        output = super().evaluation_loop(dataloader, *args, **kwargs)
        if isinstance(dataloader, ReplicaLoader):  # of a stream, transformers counts one replica's rows
            return output._replace(num_samples=dataloader.rows_seen)
        return output

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            "hyperparameter_search can't run a parallel model; start a job for each trial"
        )

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self._agree_on_control()
        super()._maybe_log_save_evaluate(*args, **kwargs)
        self._agree_on_control()

    def _evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        metrics = super()._evaluate(*args, **kwargs)
        self._agree_on_control()
        return metrics

    def _agree_on_control(self) -> None:
        """What a callback asks for on any rank, by a clock or only on the first, is done on all."""
        by_rank = from_all_ranks(dataclasses.asdict(self.control))
        for name in by_rank[0]:
            setattr(self.control, name, any(flags[name] for flags in by_rank))


def _is_a_causal_lm(model: Any) -> bool:
    """transformers asks by the name of the model's class, which `fully_shard` changes."""
    inner = without_peft(model)
    return any(kind.__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() for kind in type(inner).__mro__)
