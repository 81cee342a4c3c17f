"""Two torchrun nodes on loopback, each with one process."""

import contextlib
import json
import socket
import subprocess
import sys

import pytest

from tests.processes import assert_all_end
from tests.running import Run, environment, port, with_ports

PORTS = ["faulty_tp:SkipsTheHeadNormSum", "unruly:dies_on_rank_1", "unruly:rank_1_skips_a_barrier"]
SELECTION = "--hp-family qwen3 --hp-variant base --hp-mesh tp=2 --hp-mesh tp=4 --hp-device cpu"
SELECTION += " --hp-check backward,checkpoint,generation --hp-port hyper_parallel --hp-report report"
WANTED = "2-backward or 2-checkpoint] or 2-generation] or 4-backward]"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("torchrun")


@pytest.fixture(scope="module")
def run(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free_port = probe.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {free_port}"
    arguments = [*SELECTION.split(), *with_ports(*PORTS, "disruptive:behaves"), "-k", WANTED]
    variables = environment(GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0")
    with contextlib.ExitStack() as stack, (folder / "output").open("w") as output:
        nodes = []
        for node in "01":
            command = [sys.executable, *torchrun.split(), "--node-rank", node, "-m", "conformance.torchrun"]
            started = subprocess.Popen(
                [*command, *arguments], cwd=folder, env=variables, stdout=output, stderr=output
            )
            nodes.append(stack.enter_context(started))
            stack.callback(started.terminate)
        codes = [node.wait(600) for node in nodes]
    return Run(
        codes, (folder / "output").read_text(), json.loads((folder / "report/report.json").read_text())
    )


def test_the_library_passes_and_the_report_says_where(run):
    assert [case["status"] for case in run.where(port="hyper_parallel", mesh="tp=2")] == ["passed"] * 3, (
        run.output
    )
    assert run.report["torchrun"] == {"world_size": 2, "nodes": 2, "device": "cpu", "backend": "gloo"}
    assert run.report["complete"]


def test_a_mesh_with_more_ranks_than_were_started_is_refused(run):
    case = run.only(mesh="tp=4")
    assert (case["status"], case["reason"]) == ("refused", "the mesh needs 4 ranks, and torchrun started 2")


def test_a_wrong_gradient_is_found_and_every_node_fails(run):
    assert run.only(port=port(PORTS[0]))["finding"]["where"] == "model.layers.1.self_attn.k_norm.weight"
    assert run.code == [1, 1]


@pytest.mark.parametrize(
    ("name", "kind", "words"), [(PORTS[1], "crash", "SIGKILL"), (PORTS[2], "hang", "barrier")]
)
def test_a_mishap_on_the_other_node_costs_one_case(run, name, kind, words):
    finding = run.only(port=port(name))["finding"]
    assert (finding["kind"], finding["ranks"], words in finding["message"]) == (kind, [1], True)
    assert run.only(port=port("disruptive:behaves"))["status"] == "passed"


def test_no_process_is_left(run, folder):
    assert len(list(folder.glob("*.group"))) == 2
    assert_all_end(folder)
