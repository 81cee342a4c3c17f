import contextlib
import re
import runpy
import socket
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.models import small_model
from tests.running import ROOT, environment

SCRIPT = str(ROOT / "examples/fine_tune/fine_tune.py")
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def torchrun(nodes, ranks_on_each, *arguments):
    """What the first node prints."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={nodes}"]
    command += [f"--nproc-per-node={ranks_on_each}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    variables = environment(GLOO_SOCKET_IFNAME=LOOPBACK, OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    with contextlib.ExitStack() as stack:
        started = []
        for node in range(nodes):
            own = [*command, f"--node-rank={node}", SCRIPT, *arguments]
            process = subprocess.Popen(own, env=variables, stdout=subprocess.PIPE, text=True)
            started.append(stack.enter_context(process))
            stack.callback(process.terminate)
        printed = [process.communicate(timeout=300)[0] for process in started]
        assert [process.returncode for process in started] == [0] * nodes
    return printed[0]


def figures(printed):
    return [float(each) for each in re.findall(r"(?:step|loss|norm) ([\d.]+)", printed)]


def test_it_resumes_on_another_mesh_over_two_nodes_and_follows_one_process(tmp_path, monkeypatch, capsys):
    small_model("llama", vocab_size=384, tie_word_embeddings=True).save_pretrained(tmp_path / "model")
    transformers.ByT5Tokenizer().save_pretrained(tmp_path / "model")
    common = [f"--model={tmp_path}/model", "--lr=1e-3"]
    monkeypatch.setattr(sys, "argv", [SCRIPT, *common, "--steps=4", f"--export={tmp_path}/alone"])
    runpy.run_path(SCRIPT, run_name="__main__")
    expected = figures(capsys.readouterr().out)
    assert len(expected) == 4 * 3

    common.append(f"--checkpoint={tmp_path}/run")
    printed = torchrun(1, 2, *common, "--mesh=fsdp=2", "--steps=2")
    printed += torchrun(2, 1, *common, "--mesh=pp=2", "--steps=4", f"--export={tmp_path}/tuned")
    assert figures(printed) == pytest.approx(expected, rel=1e-4)
    tuned, alone = (load_file(tmp_path / name / "model.safetensors") for name in ("tuned", "alone"))
    torch.testing.assert_close(tuned, alone, rtol=0, atol=2e-4)  # a fifth of one step
