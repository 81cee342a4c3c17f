"""The Trainer's checkpoints: an export that transformers loads, and the shards that resume on any mesh."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from transformers.trainer import TRAINING_ARGS_NAME

from hyper_parallel.distributed.checkpoint.pretrained_saving import save_pretrained
from hyper_parallel.distributed.checkpoint.rank_errors import from_all_ranks, on_each_rank, on_first_rank
from hyper_parallel.distributed.checkpoint.resuming import load_checkpoint, save_checkpoint

SHARDS = "hyper_parallel"
# A classifier notes it in its config when it first sees labels.
_MAY_DIFFER = ("problem_type",)


class Saving(transformers.Trainer):
    args: Any
    lr_scheduler: Any
    model: Any

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        folder = Path(self.args.output_dir if output_dir is None else output_dir)
        save_pretrained(self.model, folder, state_dict=state_dict)

        def save_the_rest() -> None:
            tokenizer = self.processing_class
            if tokenizer is None:
                tokenizer = getattr(self.data_collator, "tokenizer", None)
            if tokenizer is not None:
                tokenizer.save_pretrained(folder)
            torch.save(self.args, folder / TRAINING_ARGS_NAME)

        on_first_rank(save_the_rest)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        if self.args.save_only_model and self.args.load_best_model_at_end:
            folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}", SHARDS)
            with _without_frozen_base(self.model):
                save_checkpoint(folder, self.model)
        super()._save_checkpoint(model, trial)
        from_all_ranks(None)  # the first rank writes the state and removes old checkpoints last

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        extra = {"scheduler": self.lr_scheduler.state_dict(), "rows_a_step": self._rows_a_step}
        with _without_frozen_base(self.model):
            save_checkpoint(Path(output_dir, SHARDS), self.model, self._bare_optimizer, extra=extra)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """The weights are loaded later, together with the optimizer."""

        def require_shards() -> None:
            if not Path(resume_from_checkpoint, SHARDS).is_dir():
                raise ValueError(
                    f"resume_from_checkpoint={str(resume_from_checkpoint)!r} has no folder {SHARDS}, which "
                    "hyper_parallel.Trainer writes unless save_only_model is set; to start from its weights, "
                    "load it with hyper_parallel.from_pretrained"
                )

        on_each_rank(require_shards)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        optimizer = self._bare_optimizer
        with _without_frozen_base(self.model):
            extra = load_checkpoint(Path(checkpoint, SHARDS), self.model, optimizer, allow=_MAY_DIFFER)
        if extra["rows_a_step"] != self._rows_a_step and not self.args.ignore_data_skip:
            raise ValueError(
                f"the checkpoint took {extra['rows_a_step']} rows a step and this run takes "
                f"{self._rows_a_step}, so it would repeat or skip data; change per_device_train_batch_size "
                "or gradient_accumulation_steps, or set ignore_data_skip=True"
            )
        scheduler = extra["scheduler"]
        # These are the first rank's, and another stage may have other groups.
        for name, option in (("base_lrs", "initial_lr"), ("_last_lr", "lr")):
            if name in scheduler:
                scheduler[name] = [group[option] for group in optimizer.param_groups]
        self.lr_scheduler.load_state_dict(scheduler)

    def _load_best_model(self) -> None:
        assert self.state.best_model_checkpoint
        with _without_frozen_base(self.model):
            load_checkpoint(Path(self.state.best_model_checkpoint, SHARDS), self.model, allow=_MAY_DIFFER)

    @property
    def _rows_a_step(self) -> int:
        return self.get_total_train_batch_size(self.args)

    @property
    def _bare_optimizer(self) -> Any:
        optimizer = self.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        return optimizer


def _without_frozen_base(model: nn.Module) -> AbstractContextManager[Any]:
    """The next run starts from them anyway. An adapter that is frozen now may have been trained before."""

    def drop_frozen(module: Any, state: dict[str, Any], *_: Any) -> None:
        for name, tensor in list(state.items()):
            is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
            if is_frozen and module.peft_config.keys().isdisjoint(name.split(".")):
                del state[name]

    return (
        model.register_state_dict_post_hook(drop_frozen) if hasattr(model, "peft_config") else nullcontext()
    )
