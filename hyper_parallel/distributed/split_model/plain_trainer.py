"""Stops transformers' own Trainer, which would give each rank other rows, and hang when it saves."""

from torch import nn


class _Refusal:
    def __bool__(self) -> bool:
        raise ValueError(
            "transformers' Trainer can't run a parallel model; use hyper_parallel.Trainer, which takes the "
            "same arguments, or hyper_parallel.SFTTrainer in place of TRL's"
        )


def refuse_the_plain_trainer(model: nn.Module) -> None:
    """A private flag of transformers, which only the Trainer tests, and does so when it is made."""
    vars(model)["_is_distributed_loading_by_transformers"] = _Refusal()
