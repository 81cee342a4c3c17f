"""The Trainer's page and example, and the loss function on the page of `train_step`."""

import contextlib
import runpy
import sys
from unittest.mock import patch

import pytest
import torch
import transformers

import hyper_parallel
from tests.hyper_parallel.trainer.runs import assert_same, history, in_environment
from tests.manual.pages import run_python
from tests.models import beside, labelled, small_model
from tests.running import ROOT


@pytest.fixture
def folder(tmp_path):
    small_model(vocab_size=384).save_pretrained(tmp_path / "model")
    transformers.ByT5Tokenizer().save_pretrained(tmp_path / "model")
    return tmp_path


def both_blocks(folder):
    import datasets
    import trl

    names = {
        "hyper_parallel": hyper_parallel,
        "transformers": transformers,
        "trl": trl,
        "path_or_id": "model",
    }
    names["tokenizer"] = transformers.ByT5Tokenizer()
    names["dataset"] = [{"input_ids": [5, 6, 7, 8], "labels": [5, 6, 7, 8]}] * 8
    names["texts"] = datasets.Dataset.from_dict({"text": ["Good morning", "Hi"] * 8})
    with contextlib.chdir(folder):
        names = run_python("trainer", **names)
        steps = names["trainer"].state.global_step
        return steps, run_python("trainer", 1, **names)["trainer"].state.global_step


def test_the_page(ranks, folder):
    assert ranks(2).run(in_environment, both_blocks, folder) == [(2, 3)] * 2
    tuned = transformers.AutoModelForCausalLM.from_pretrained(folder / "tuned")
    assert 0 < (tuned.lm_head.weight - small_model(vocab_size=384).lm_head.weight).abs().max() < 1e-3


def example(folder, options):
    script = str(ROOT / "examples/trainer/train.py")
    with contextlib.chdir(folder), patch.object(sys, "argv", [script, "--model=model", *options.split()]):
        return history(runpy.run_path(script)["trainer"])[-1]


def test_the_example_resumes_on_another_mesh(ranks, folder):
    expected = ranks(2).run(in_environment, example, folder, "--steps=2 --output=at_once")
    ranks(2).run(in_environment, example, folder, "--steps=1")
    assert_same(ranks(2).run(in_environment, example, folder, "--mesh=fsdp=2 --steps=2 --resume"), expected)


def focal_losses():
    (model, reference), batch = beside(small_model(), "tp=2"), labelled("unmasked")
    names = run_python("training", 2, torch=torch, hyper_parallel=hyper_parallel, model=model, batches=batch)
    count = (batch["labels"][:, 1:] != -100).sum()
    return names["loss"].item(), names["focal_loss"](reference(**batch), batch["labels"], count).item()


def test_the_own_loss(ranks):
    for found, expected in ranks(2).run(focal_losses):
        assert found == pytest.approx(expected, rel=1e-5)
