import subprocess
import sys

import pytest
import torch
import transformers

import hyper_parallel
from tests.models import mesh_of
from tests.running import ROOT, environment

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "What is gravity?",
    "Write a short story about a lighthouse keeper.",
    "List five fruits and describe each.",
]


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")


@pytest.fixture(scope="module")
def prompts(tokenizer):
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    return dict(
        tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    )


@pytest.fixture(scope="module")
def expected(prompts):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    return model.generate(**prompts, max_new_tokens=24, do_sample=False, eos_token_id=None)


def greedy_tokens(mesh, prompts):
    model = hyper_parallel.from_pretrained(MODEL, mesh_of(mesh), dtype=torch.float32)
    config = hyper_parallel.GenerationConfig(
        max_new_tokens=24, eos_token_id=None, context_parallel_cache="cp" in mesh
    )
    return hyper_parallel.generate(model, generation_config=config, **prompts).tolist()


@pytest.mark.parametrize("mesh", ["tp=2", "cp=2", "pp=2"])
def test_greedy_tokens_are_transformers(ranks, prompts, expected, mesh):
    assert expected.shape[1] - prompts["input_ids"].shape[1] == 24
    size = 2 ** mesh.count("=")
    assert ranks(size).run(greedy_tokens, mesh, prompts) == [expected.tolist()] * size


def test_the_example_chats(tokenizer, prompts, expected):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += ["--nproc-per-node=2", ROOT / "examples/chat/chat.py", "--max-new-tokens=12"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    variables = environment(GLOO_SOCKET_IFNAME=loopback, OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    typed = f"{QUESTIONS[0]}\nThank you.\n"
    ended = subprocess.run(command, input=typed, env=variables, capture_output=True, text=True, timeout=300)
    first = tokenizer.decode(expected[0, prompts["input_ids"].shape[1] :][:12])
    assert (ended.returncode, ended.stdout[: len(first)]) == (0, first), ended.stderr
    assert ended.stdout.removeprefix(first).strip()
