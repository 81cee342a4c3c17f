import os

import pytest

from conformance.families.discovery import discoverable_families
from conformance.plugin.settings.listed_types import listed_families
from tests.running import run_pytest

TRIPWIRE = "open('tripped', 'w').close()\nraise ImportError('torch was imported')\n"
ON_16_CORES = """
import os
import pytest

os.sched_getaffinity = lambda pid: range(16)

def pytest_xdist_auto_num_workers():
    return 16

@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session):
    pytest.exit(f"WORKERS: {session.config.option.numprocesses}.")
"""


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("--help --hp-family qwen", 0, "--hp-cov-floors"),
        ("--hp-list", 0, "qwen3_moe"),
        ("--hp-family gtp2", 4, "did you mean gpt2?"),
        ("--hp-family t5.masked_lm", 4, "t5 has no such head; it has t5.seq2seq"),
        ("--hp-family gpt2 --hp-check foward", 4, "did you mean forward?"),
        ("--hp-family qwen --hp-passing absent.txt", 4, "--hp-passing-update writes it"),
        ("--hp-family qwen --hp-cov-floors module=80", 4, "it needs --hp-cov DIR"),
        ("--hp-family qwen --hp-cov c --hp-cov-floors 80", 4, "like package=90,module=80"),
        ("--hp-family qwen --hp-cov c --hp-cov-source absent", 4, "it is no package"),
    ],
)
def test_no_process_imports_torch(tmp_path, arguments, code, words):
    (tmp_path / "torch.py").write_text(TRIPWIRE)
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    run = run_pytest(arguments, cwd=tmp_path, report=False, PYTHONPATH=path)
    assert (run.code, words in run.output) == (code, True), run.output
    assert not (tmp_path / "tripped").exists()


def test_the_types_read_from_the_source_are_transformers_own():
    assert listed_families() == discoverable_families()


@pytest.mark.parametrize(
    ("arguments", "workers"),
    [("", 16), ("--hp-family qwen3", 4), ("--hp-family qwen3 --hp-mesh tp=2 --hp-mesh tp=3", 5)],
)
def test_n_auto_counts_ranks(tmp_path, arguments, workers):
    (tmp_path / "conftest.py").write_text(ON_16_CORES)
    assert f"WORKERS: {workers}." in run_pytest(f"{arguments} -n auto", cwd=tmp_path, report=False).output
