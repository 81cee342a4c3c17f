"""The reference is TRL's SFTTrainer in one process."""

import pytest
import transformers

import hyper_parallel
from tests.hyper_parallel.trainer.runs import arguments, exported, history, placed
from tests.models import small_model

TEXTS = [f"{number} is {'very ' * (number % 4)}{'odd' if number % 2 else 'even'}" for number in range(23)]


def packed_run(mesh, folder, family, loss_type):
    import datasets
    import trl

    data = datasets.Dataset.from_dict({"text": TEXTS})
    settings = {"packing": True, "max_length": 40, "pad_to_multiple_of": 40, "loss_type": loss_type}
    settings |= {"bf16": False, "eval_strategy": "epoch", "num_train_epochs": 1}
    trainer = (hyper_parallel if mesh else trl).SFTTrainer(
        placed(small_model(family, vocab_size=385).float(), mesh),
        arguments(mesh, folder, trl.SFTConfig, **settings),
        train_dataset=data,
        eval_dataset=data.select(range(12)),
        processing_class=transformers.ByT5Tokenizer(),
    )
    trainer.train()
    return history(trainer), exported(trainer, folder / "tuned")


@pytest.mark.parametrize("mesh", ["fsdp=2", "tp=2", "cp=2", "pp=2", "dp=2,tp=2,sp=1"])
def test_packing(compare, mesh):
    compare(packed_run, mesh, "qwen3", "nll")


@pytest.mark.parametrize("mesh", ["tp=2,ep=2", "pp=2"])
def test_experts_with_their_auxiliary_loss(compare, mesh):
    compare(packed_run, mesh, "qwen3_moe", "dft")
