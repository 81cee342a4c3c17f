"""The guide and the example, on a small model that lies in a folder with the Hub model's name."""

import contextlib
import io
import re
import runpy
import sys
from unittest.mock import patch

import pytest
import torch
import transformers

from tests.manual.pages import run_python
from tests.models import small_model
from tests.running import ROOT

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    cwd = tmp_path_factory.mktemp("lora")
    model = small_model("llama", vocab_size=384, num_hidden_layers=2, tie_word_embeddings=True)
    model.save_pretrained(cwd / NAME)
    tokenizer = transformers.ByT5Tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}: "
    tokenizer.save_pretrained(cwd / NAME)
    return cwd


def follow_the_guide(cwd):
    names = {}
    with contextlib.chdir(cwd):
        for number in range(4):
            names = run_python("lora", number, **names)
        base = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
    batch = names["batches"][0]
    for model in (names["tuned"], names["merged"]):
        assert model.generate(input_ids=names["asked"], max_new_tokens=12).equal(names["tokens"])
        assert model(**batch).loss < 0.97 * base(**batch).loss
    torch.testing.assert_close(names["tuned"](**batch).loss, names["merged"](**batch).loss)


def test_the_guide_trains_exports_and_generates(ranks, folder):
    ranks(2).run(follow_the_guide, folder)


def losses_of_the_example(cwd, *arguments):
    script = str(ROOT / "examples/lora/lora.py")
    with (
        contextlib.chdir(cwd),
        patch.object(sys, "argv", [script, "--steps=3", *arguments]),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_path(script, run_name="__main__")
    return [float(each) for each in re.findall(r"loss ([\d.]+)", printed.getvalue())]


def test_the_example_follows_one_process(ranks, folder):
    expected = losses_of_the_example(folder, "--out=alone")
    assert len(expected) == 3
    assert ranks(2).run(losses_of_the_example, folder, "--mesh=fsdp=2")[0] == pytest.approx(
        expected, rel=1e-5
    )
