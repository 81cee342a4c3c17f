"""The reference is transformers' Trainer in one process. That pins the private methods we override."""

import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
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


def accuracy(prediction):
    guesses, labels = prediction.predictions[:, :-1].argmax(-1), prediction.label_ids[:, 1:]
    return {"accuracy": (guesses == labels)[labels != -100].mean(), "rows": len(labels)}


def trainer_of(mesh, folder, family="qwen3", **settings):
    """The last batch of an epoch has one row, so a replica has none. That of an evaluation has three."""
    model = placed(small_model(family, tie_word_embeddings=True).float(), mesh)
    args = arguments(mesh, folder, eval_strategy="epoch", include_num_input_tokens_seen=True, **settings)
    return trainer_class(mesh)(model, args, collate, rows(13), rows(7, 1), compute_metrics=accuracy)


def whole_run(mesh, folder, family):
    trainer = trainer_of(mesh, folder, family)
    trainer.train()
    prediction = trainer.predict(rows(5, 2))
    trainer.compute_metrics = None
    trainer.evaluate()
    results = prediction.predictions, prediction.label_ids, prediction.metrics["test_loss"]
    return history(trainer), results, exported(trainer, folder / "tuned")


@pytest.mark.parametrize("mesh", ["dp=2", "fsdp=2", "tp=2,sp=1", "cp=2", "pp=2", "pp=2,fsdp=2"])
def test_a_run_is_that_of_one_process(compare, mesh):
    compare(whole_run, mesh, "qwen3")


def test_experts(compare):
    compare(whole_run, "fsdp=2,ep=2", "qwen3_moe")


def first_leg(mesh, folder):
    trainer_of(mesh, folder, "qwen3_moe", save_strategy="steps", save_steps=3, save_total_limit=2).train()


def second_leg(mesh, folder):
    checkpoint = str(folder / "checkpoint-3")
    with pytest.raises(ValueError, match="took 8 rows a step and this run takes 4"):
        trainer_of(mesh, folder, "qwen3_moe", gradient_accumulation_steps=1).train(checkpoint)
    trainer = trainer_of(mesh, folder, "qwen3_moe")
    trainer.train(checkpoint)
    return history(trainer)[:-1], exported(trainer, folder / "tuned")


@pytest.mark.parametrize(("first", "second"), [("fsdp=2,ep=2", "pp=2"), ("pp=2", "fsdp=2,ep=2")])
def test_resuming_within_an_epoch_on_another_mesh(ranks, compare, tmp_path, first, second):
    logs, _, weights = compare.expected(whole_run, "qwen3_moe")
    ranks(2).run(in_environment, first_leg, first, tmp_path)
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-3")
    for found in ranks(2).run(in_environment, second_leg, second, tmp_path):
        assert_same(found, (logs[:-2], weights))


def resumed_with_noise(folder):
    """The collator and NEFTune draw on the first stage, and dropout on the second."""
    histories = []
    for checkpoint in (None, str(folder / "checkpoint-2")):
        model = small_model().float()
        model.model.layers[1].self_attn.attention_dropout = 0.3
        args = arguments("pp=2", folder, save_strategy="epoch", neftune_noise_alpha=5.0)
        trainer = hyper_parallel.Trainer(placed(model, "pp=2"), args, masking_at_random, rows(13))
        trainer.train(checkpoint)
        histories.append(history(trainer)[:-1])
    assert_same(*histories, tolerance=1e-6)


def test_resuming_on_the_same_mesh_draws_the_same_noise(ranks, tmp_path):
    ranks(2).run(in_environment, resumed_with_noise, tmp_path)


def gathered(folder):
    accelerator = trainer_of("dp=2", folder).accelerator
    own = torch.tensor([1.0 + accelerator.process_index] * (1 + accelerator.process_index))
    assert accelerator.gather({"own": own})["own"].tolist() == [1, 2, 2]
    assert accelerator.reduce(own[0], "mean") == 1.5
    assert accelerator.gather_for_metrics([f"{own[0]:.0f}"]) == ["1", "2"]
    assert trainer_of("tp=2", folder).accelerator.reduce(torch.ones(())) == 1


def test_the_accelerator_gathers_over_the_replicas(ranks, tmp_path):
    ranks(2).run(in_environment, gathered, tmp_path)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(rows(self.count))


def squared_loss(outputs, labels, num_items_in_batch):
    losses = F.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="none")
    return losses.square().sum() / num_items_in_batch


def other_losses_and_data(mesh, folder):
    class ByRows(trainer_class(mesh)):
        loss_is_scaled_for_ga = False

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs)
            loss = outputs.logits[:, 2].logsumexp(-1).square().mean()
            return (loss, outputs) if return_outputs else loss

    config = small_model(num_labels=3, pad_token_id=1).config
    torch.manual_seed(0)
    classifier = transformers.AutoModelForSequenceClassification.from_config(config, dtype=torch.float32)
    classes = [row | {"labels": number % 3} for number, row in enumerate(rows(11))]
    grouped = {"label_smoothing_factor": 0.2, "train_sampling_strategy": "group_by_length"}
    results = []
    for kind, model, data, settings, options in [
        (ByRows, None, rows(11), {"optim": "sgd"}, {}),
        (
            None,
            None,
            rows(11),
            {"dataloader_drop_last": True, "optim": "adafactor"},
            {"compute_loss_func": squared_loss},
        ),
        (None, None, rows(11), grouped, {}),
        (None, None, Stream(9), {"max_grad_norm": 0, "activation_checkpointing": True}, {}),
        (None, classifier, classes, {"optim": "adagrad"}, {}),
    ]:
        args = arguments(mesh, folder, max_steps=2, **settings)
        model = placed(small_model().float() if model is None else model, mesh)
        trainer = (kind or trainer_class(mesh))(model, args, collate, data, data, **options)
        trainer.train()
        trainer.evaluate()
        results.append(history(trainer))
    return results


@pytest.mark.parametrize("mesh", ["fsdp=2", "cp=2", "pp=2"])
def test_own_losses_smoothing_streams_and_classifiers(compare, mesh):
    compare(other_losses_and_data, mesh)


class StopsFromTheFirstRank(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.is_world_process_zero and state.global_step == 3:
            control.should_training_stop = True


def steered_by_callbacks(mesh, folder):
    settings = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    settings |= {"load_best_model_at_end": True, "greater_is_better": True, "save_only_model": True}
    trainer = trainer_class(mesh)(
        model_init=lambda: placed(small_model().float(), mesh),
        args=arguments(mesh, folder, **settings),
        data_collator=collate,
        train_dataset=rows(13),
        eval_dataset=rows(3),
        callbacks=[StopsFromTheFirstRank()],
    )
    trainer.train()
    assert (trainer.state.global_step, trainer.state.best_global_step) == (3, 1)
    return history(trainer), exported(trainer, folder / "best")


def test_callbacks_and_the_best_model(compare):
    compare(steered_by_callbacks, "tp=2")


def masking_at_random(batch):
    batch = collate(batch)
    return batch | {"labels": batch["labels"].where(torch.rand(batch["labels"].shape) < 0.7, -100)}


def noisy_loss(outputs, labels, num_items_in_batch):
    return squared_loss(outputs, labels, num_items_in_batch) * torch.rand(())


def refusals(folder):
    with pytest.raises(ValueError, match="needs fp16=True"):
        hyper_parallel.Trainer(placed(small_model().float(), "tp=2", "float16"), arguments("tp=2", folder))
    model = placed(small_model().float(), "tp=2")
    with pytest.raises(ValueError, match=r"use hyper_parallel\.Trainer"):
        transformers.Trainer(model, arguments("tp=2", folder))
    with pytest.raises(ValueError, match="Qwen3ForCausalLM is not parallel"):
        hyper_parallel.Trainer(small_model(), arguments("tp=2", folder))
    for name, value in {
        **{"auto_find_batch_size": True, "optim": "adamw_bnb_8bit", "average_tokens_across_devices": False},
        **{"neftune_noise_alpha": 5.0, "train_sampling_strategy": "batch_rebalance"},
        "accelerator_config": {"split_batches": True},
    }.items():
        with pytest.raises(ValueError, match=f"^{name}.* can't be honoured"):
            hyper_parallel.Trainer(model, arguments("tp=2", folder, **{name: value}))
    trainer = hyper_parallel.Trainer(
        model, arguments("tp=2", folder, max_steps=1), masking_at_random, rows(8)
    )
    trainer.compute_loss_func = noisy_loss
    with pytest.raises(ValueError, match="has no folder hyper_parallel"):
        trainer.train(str(folder))
    with pytest.raises(KeyError, match="labels"):
        trainer.evaluate([{"input_ids": [3]}])
    return trainer.train().training_loss


def test_refusals_and_a_collator_and_a_loss_that_draw(ranks, tmp_path):
    first, second = ranks(2).run(in_environment, refusals, tmp_path)
    assert first == second > 0


def in_mixed_precision(mesh, folder, flag, option):
    model = placed(small_model(tie_word_embeddings=True).float(), mesh, option)
    args = arguments(mesh, folder, use_cpu=True, max_steps=3, save_strategy="epoch", **{flag: True})
    trainer, dtypes = hyper_parallel.Trainer(model, args, collate, rows(13)), set()
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda *call: dtypes.add(call[2].dtype))
    if scaler := trainer.accelerator.scaler:
        scaler.load_state_dict(scaler.state_dict() | {"scale": 2.0**60, "backoff_factor": 2.0**-50})
    trainer.train()
    assert dtypes == {torch.float16 if scaler else torch.bfloat16}
    assert trainer.predict(rows(3)).predictions.dtype == "float32"
    return history(trainer), scaler and scaler.get_scale()


@pytest.mark.parametrize(
    ("mesh", "flag", "option"),
    [
        ("tp=2", "bf16", None),
        ("fsdp=2", "bf16", "bfloat16"),
        ("pp=2", "fp16", None),
        ("cp=2", "fp16", "float16"),
    ],
)
def test_mixed_precision(ranks, compare, tmp_path, mesh, flag, option):
    exact = compare.expected(whole_run, "qwen3")[0][0]
    for logs, scale in ranks(2).run(in_environment, in_mixed_precision, mesh, tmp_path, flag, option):
        assert logs[0]["loss"] == pytest.approx(exact["loss"], rel=0.02)
        if flag == "bf16":
            assert logs[0]["grad_norm"] == pytest.approx(exact["grad_norm"], rel=0.05)
        else:  # the first step overflows, and all ranks skip it
            assert scale == 2**10
            assert not math.isfinite(logs[0]["grad_norm"])
            assert logs[2]["grad_norm"] == pytest.approx(exact["grad_norm"], rel=0.5)


def compiled(mesh, folder):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    args = arguments(mesh, folder, max_steps=2, torch_compile_backend="eager" if mesh else None)
    trainer = trainer_class(mesh)(placed(small_model().float(), mesh), args, collate, rows(16))
    args.torch_compile_backend = backend  # which accelerate would not know
    trainer.train()
    assert bool(graphs) == bool(mesh)
    return history(trainer)


def test_compiled_layers(compare):
    compare(compiled, "pp=2")


def test_the_package_loads_neither_trainer():
    names = "{'trl', 'transformers.trainer', 'hyper_parallel.trainer'}"
    script = f"import sys; from hyper_parallel import *; assert not {names} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)
