"""What the conformance harness costs, as ratios within one run. Memory figures need Linux.

    python benchmarks/harness.py [case] [one-family] [qwen] [layers] [parameters] [memory]

With no argument it runs every part. Times are wall-clock, so nothing else may use the machine.
"""

import argparse
import contextlib
import copy
import itertools
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from conformance.judge.process import JudgeProcess
from conformance.plan.cases import Case
from conformance.plugin import options
from conformance.plugin.settings.reading import read_settings
from conformance.plugin.settings.request import Request

BARE_IMPORT = "import torch, transformers.models.qwen3.modeling_qwen3"
TRAINING = "inventory,forward,backward,step"
# Large enough that the model, and not the harness, takes the time and the memory.
SCALED = {"hidden_size": 256, "head_dim": 32, "intermediate_size": 512}
TENFOLD = {
    "layers": {"num_hidden_layers": 20},
    "parameters": {"hidden_size": 800, "head_dim": 100, "intermediate_size": 1728},
}


def timed(function: Callable[..., Any], *args: Any) -> float:
    started = time.perf_counter()
    function(*args)
    return time.perf_counter() - started


def qwen3_cases(judge: JudgeProcess, checks: str, variant: str = "", **fields: int) -> list[Case]:
    typed = {
        options.FAMILY: ["qwen3"],
        options.MESH: ["tp=2"],
        options.CHECK: [checks],
        options.VARIANT: [variant] if variant else [],
        options.CONFIG: [f"{name}={value}" for name, value in fields.items()],
    }
    return read_settings(Request(typed, Path.cwd(), []), judge).cases()


def require_pass(judge: JudgeProcess, *cases: Case) -> None:
    for case in cases:
        if (outcome := judge.judge(case)).status != "passed":
            sys.exit(f"{case.id} {outcome.status}: {outcome.finding or outcome.reason}")


@contextlib.contextmanager
def warm_judge() -> Iterator[JudgeProcess]:
    with contextlib.closing(JudgeProcess()) as judge:
        require_pass(judge, *qwen3_cases(judge, TRAINING, "pad_token_id"))
        yield judge


def mebibytes(judge: JudgeProcess, field: str) -> float:
    """Summed over the server, the judge and the ranks."""
    pids = subprocess.check_output(["pgrep", "-g", str(judge.ask("os:getpgrp"))], text=True).split()
    statuses = "".join(Path(f"/proc/{pid}/status").read_text() for pid in pids)
    return sum(map(int, re.findall(rf"{field}:\s+(\d+) kB", statuses))) / 1024


def plain_rank(rank: int, folder: str, rounds: int) -> None:
    """A usual test of a port: one batch, forward and backward, with the reference on every rank."""
    import torch
    import torch.distributed as dist

    import hyper_parallel
    from conformance.families.catalogue import FAMILIES
    from conformance.families.reference import build_reference
    from conformance.families.subject import Subject
    from conformance.worker.tensors import whole

    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    mesh = hyper_parallel.build_mesh("tp=2")

    def compare() -> None:
        reference, ids = build_reference(Subject(FAMILIES["qwen3"])), torch.arange(96).view(4, 24)
        port = hyper_parallel.parallelize(copy.deepcopy(reference), mesh)
        results = []
        for model in (port, reference):
            output = model(input_ids=ids, labels=ids)
            output.loss.backward()
            results.append([whole(output.logits), *(whole(weight.grad) for weight in model.parameters())])
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)

    seconds = [timed(compare) for _ in range(rounds)]
    Path(folder, f"seconds{rank}").write_text(str(statistics.median(seconds)))
    dist.destroy_process_group()


def spawn_plain_ranks(rounds: int) -> float:
    """Returns the seconds of one comparison."""
    with tempfile.TemporaryDirectory() as folder:
        spawn = multiprocessing.get_context("spawn")
        ranks = [spawn.Process(target=plain_rank, args=(rank, folder, rounds)) for rank in range(2)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
        return max(float(Path(folder, f"seconds{rank}").read_text()) for rank in range(2))


def one_case(arguments: argparse.Namespace) -> None:
    persistent, spawns = spawn_plain_ranks(21), []
    seconds: dict[str, list[float]] = {}
    with warm_judge() as judge:
        # Each model once, as in a run: a repeated case would find its reference's results ready.
        cases = qwen3_cases(judge, f"{TRAINING},generation")
        # The sides take turns, since a machine's speed drifts.
        turn = -(-len(cases) // arguments.repeats)
        for number, case in enumerate(cases):
            if number % turn == 0:
                spawns.append(timed(spawn_plain_ranks, 1))
            seconds.setdefault(case.check, []).append(timed(require_pass, judge, case))
    fresh = statistics.median(spawns)
    print(f"a plain comparison: {fresh:.2f} s on fresh ranks, {persistent:.3f} s on persistent ones")
    for check, own in {**seconds, "any of them": list(itertools.chain(*seconds.values()))}.items():
        mean = statistics.mean(own)
        print(
            f"  {check:12} {mean:.3f} s: 1/{fresh / mean:.0f} of fresh, {mean / persistent:.1f} x persistent"
        )


def command(selection: str, repeats: int) -> None:
    def run(*words: str) -> None:
        subprocess.run([sys.executable, *words], check=True, stdout=subprocess.DEVNULL)

    pairs = [
        (timed(run, "-c", BARE_IMPORT), timed(run, "-m", "pytest", *selection.split()))
        for _ in range(repeats)
    ]
    bare, judged = map(statistics.median, zip(*pairs, strict=True))
    print(f"pytest {selection}: {judged:.1f} s, {judged / bare:.1f} x a bare import of {bare:.1f} s")


def scaling(what: str) -> None:
    figures = []
    for fields in (SCALED, SCALED | TENFOLD[what]):
        with warm_judge() as judge:
            idle = mebibytes(judge, "VmRSS")
            cases = qwen3_cases(judge, TRAINING, "base", **fields)
            seconds = timed(require_pass, judge, *cases)
            weights = judge.ask("conformance.families.reference:count_weights", cases[0].subject)
            figures.append((weights, seconds, mebibytes(judge, "VmHWM") - idle))
    print(f"ten times the {what}")
    for unit, small, large in zip(("weights", "s", "MiB at the peak, over idle"), *figures, strict=True):
        print(f"  {small:,.1f} -> {large:,.1f} {unit}: {large / small:.1f} x")


def memory(arguments: argparse.Namespace) -> None:
    with warm_judge() as judge:
        cases, sizes = qwen3_cases(judge, f"{TRAINING},generation"), []
        # After whole rounds, so that each figure is taken with the same reference in memory.
        while len(sizes) * len(cases) < arguments.cases:
            require_pass(judge, *cases)
            sizes.append(mebibytes(judge, "VmRSS"))
            print(f"after {len(sizes) * len(cases)} cases: {sizes[-1]:.0f} MiB")
    print(f"  {sizes[-1] / sizes[0]:.3f} x the first figure")


PARTS: dict[str, Callable[[argparse.Namespace], None]] = {
    "case": one_case,
    "one-family": lambda arguments: command("--hp-family qwen3 --hp-mesh tp=2", arguments.repeats),
    "qwen": lambda arguments: command("--hp-family qwen", arguments.repeats),
    "layers": lambda _: scaling("layers"),
    "parameters": lambda _: scaling("parameters"),
    "memory": memory,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--repeats", type=int, default=3, help="of each whole process; the median is shown")
    parser.add_argument("--cases", type=int, default=500, help="the least that the memory part runs")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(sorted(unknown))}")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    for part in arguments.parts or PARTS:
        PARTS[part](arguments)


if __name__ == "__main__":
    main()
