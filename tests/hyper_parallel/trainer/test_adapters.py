"""Both trainers with LoRA. The reference is the plain trainer with peft in one process."""

import math

import pytest
import torch
import transformers

import hyper_parallel
from tests.hyper_parallel.trainer.runs import (
    arguments,
    assert_same,
    collate,
    exported,
    history,
    in_environment,
    placed,
    rows,
    trainer_class,
)
from tests.models import small_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def lora_trainer(mesh, folder, layers=None, **settings):
    import peft

    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], layers_to_transform=layers)
    config.task_type = "CAUSAL_LM"
    model = placed(small_model(tie_word_embeddings=True).float(), mesh)
    torch.manual_seed(0)
    model = peft.get_peft_model(model, config)
    args = arguments(mesh, folder, eval_strategy="epoch", **settings)
    return trainer_class(mesh)(model, args, collate, rows(13), rows(3))


def lora_run(mesh, folder, checkpoint=None):
    trainer = lora_trainer(mesh, folder, save_strategy="steps", save_steps=1)
    trainer.train(checkpoint)
    return history(trainer)[:-1], exported(trainer, folder / "tuned")


@pytest.mark.parametrize(("first", "second"), [("tp=2", "pp=2"), ("pp=2", "fsdp=2"), ("cp=2", "tp=2")])
def test_lora_trains_and_resumes_on_another_mesh(ranks, compare, tmp_path, first, second):
    checkpoint = tmp_path / "checkpoint-1"
    for mesh, start in ((first, None), (second, str(checkpoint))):
        for found in ranks(2).run(in_environment, lora_run, mesh, tmp_path, start):
            assert_same(found, compare.expected(lora_run))
    stored = sum(file.stat().st_size for file in (checkpoint / "hyper_parallel").rglob("*.distcp"))
    assert stored < 4 * small_model().num_parameters() / 2


def resume_beside_an_inactive_adapter(folder):
    import peft

    def trainer_with(value):
        trainer = lora_trainer("tp=2", folder, save_strategy="epoch")
        inactive = [each for name, each in trainer.model.named_parameters() if "lora_B.default" in name]
        for weight in inactive:
            torch.nn.init.constant_(weight, value)
        trainer.model.add_adapter("second", peft.LoraConfig(r=2, target_modules=["q_proj"]))
        trainer.model.set_adapter("second")
        return trainer, inactive

    trainer_with(0.25)[0].train()
    trainer, inactive = trainer_with(0.0)
    trainer.train(str(folder / "checkpoint-2"))
    assert all(weight.full_tensor().eq(0.25).all() for weight in inactive)
    with pytest.raises(ValueError, match="torch_compile=True"):
        hyper_parallel.Trainer(torch.compile(trainer.model), trainer.args)


def test_a_checkpoint_keeps_an_inactive_adapter(ranks, tmp_path):
    ranks(2).run(in_environment, resume_beside_an_inactive_adapter, tmp_path)


def with_a_frozen_stage(folder):
    trainer = lora_trainer("pp=2", folder, layers=[1], fp16=True, save_strategy="epoch")
    trainer.accelerator.scaler.load_state_dict(
        trainer.accelerator.scaler.state_dict() | {"scale": 2.0**60, "backoff_factor": 2.0**-50}
    )
    trainer.train()
    trainer.train(str(folder / "checkpoint-2"))
    return [
        entry["grad_norm"] for entry in history(trainer) if "grad_norm" in entry
    ], trainer.accelerator.scaler.get_scale()


def test_a_stage_with_nothing_to_train_follows_the_loss_scale(ranks, tmp_path):
    for norms, scale in ranks(2).run(in_environment, with_a_frozen_stage, tmp_path):
        assert [math.isfinite(norm) for norm in norms] == [False, True, True, True]
        assert scale == 2**10


def sft_with_a_peft_config(mesh, folder):
    import datasets
    import peft
    import trl

    settings = {"packing": True, "max_length": 24, "pad_to_multiple_of": 24, "bf16": False, "max_steps": 2}
    trainer = (hyper_parallel if mesh else trl).SFTTrainer(
        placed(small_model(vocab_size=384).float(), mesh),
        arguments(mesh, folder, trl.SFTConfig, **settings),
        train_dataset=datasets.Dataset.from_dict(
            {"text": [f"{number**3} is a cube" for number in range(20)]}
        ),
        processing_class=transformers.ByT5Tokenizer(),
        peft_config=peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train()
    trainer.evaluate(datasets.Dataset.from_dict({"text": ["8 is a cube"]}))
    return history(trainer), exported(trainer, folder / "tuned")


@pytest.mark.parametrize("mesh", ["fsdp=2", "tp=2", "pp=2"])
def test_trl_adds_the_adapter(compare, mesh):
    compare(sft_with_a_peft_config, mesh)


def with_an_added_weight(mesh, folder):
    model = placed(small_model().float(), mesh)
    model.model.norm.gain = gain = torch.nn.Parameter(torch.ones(()))
    model.model.norm.register_forward_hook(lambda *call: call[2] * gain)
    trainer = trainer_class(mesh)(model, arguments(mesh, folder, max_steps=2), collate, rows(13))
    trainer.train()
    return history(trainer), gain.item()


def test_a_plain_parameter_beside_split_ones(compare):
    compare(with_an_added_weight, "tp=2")
