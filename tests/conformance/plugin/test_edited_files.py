"""Lists, snapshots, ini files and folders, as users edit and share them."""

import contextlib
import json

import pytest

from conformance.baselines.snapshots import snapshot_path
from conformance.baselines.stale_files import stale_files
from conformance.judge.process import JudgeProcess
from conformance.plan.selection import select_cases
from conformance.plugin.options import OPTIONS
from conformance.plugin.settings.reading import read_settings
from conformance.plugin.settings.request import Request
from conformance.report.records import write_report
from tests.running import ROOT, run_pytest
from tests.warm_server import BorrowedServer

CASE = "qwen3-base-dp=2,tp=2-forward"
NO_CASE = "--hp-family qwen3 -k none_of_them"


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """Of one case, in a project with `port.py` and `mine/port.py`. Keywords are ini keys without `hp_`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("conformance.judge.process.Server", BorrowedServer)
    for folder in (".", "mine", "C# #1"):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "port.py").write_text("def f(model, mesh):\n    return model\n\n\ng = f\n")

    def read(text="", *, cwd=".", **given):
        (tmp_path / "list.txt").write_text(text, "utf-8")
        given = {"families": "qwen3", "variants": "base", "meshes": "dp=2,tp=2", "checks": "forward", **given}
        typed = {option: [given[option.ini[3:]]] for option in OPTIONS if option.ini[3:] in given}
        with contextlib.closing(JudgeProcess()) as judge:
            return read_settings(Request(typed, tmp_path / cwd, []), judge)

    return read


def is_guarded(settings):
    (case,) = select_cases(settings)
    return bool(settings.passing.objection(case.id, "refused", "why"))


def is_known(settings):
    (case,) = select_cases(settings)
    return any(entry.explains(case.id, "mlp") for entry in settings.known_failures)


SAME_CASE = [
    (f"{CASE}  # since March", "hyper_parallel"),
    (f"{CASE}# since March", "hyper_parallel"),
    (f"{CASE}\N{NO-BREAK SPACE}#since March", "hyper_parallel"),
    (f"{CASE}-hyper_parallel", "hyper_parallel"),
    ("Qwen3-BASE-tp=2,dp=2,sp=0-Forward", "hyper_parallel"),
    (f"{CASE}-port.py:f\t# not other.py:g", "port.py:f"),
    (f"{CASE}-./port.py:f", "port.py:f"),
    (f"{CASE}-port.py:f", "./port.py:f"),
    (f"{CASE}-port.py:f", "{root}/port.py:f"),
    (f"{CASE}-{{root}}/mine/../port.py:f", "port.py:f"),
    (f"{CASE}-mine.port:f", "mine/port.py:f"),
    (f"{CASE}-mine/port.py:f", "mine.port:f"),
]


@pytest.mark.parametrize(("line", "port"), SAME_CASE)
def test_an_entry_holds_however_it_is_spelt(settings, tmp_path, line, port):
    line, port = line.format(root=tmp_path), port.format(root=tmp_path)
    found = settings(line, ports=port, passing="list.txt", known_failures="list.txt")
    assert (is_guarded(found), is_known(found), stale_files(found, found.stored)) == (True, True, [])


def test_an_entry_holds_from_another_folder_and_not_for_another_port(settings):
    assert is_guarded(
        settings(f"{CASE}-mine/port.py:f", cwd="mine", ports="port.py:f", passing="../list.txt")
    )
    assert is_guarded(
        settings(f"{CASE}-C# #1/port.py:f # ours", ports="./C# #1/port.py:f", passing="list.txt")
    )
    for other in ("mine/port.py:f", "port.py:g"):
        assert not is_guarded(settings(f"{CASE}-./port.py:f", ports=other, passing="list.txt"))


@pytest.mark.parametrize("line", ["*-./port.py:f @ mlp# why", "qwen3-*-tp=2,dp=2-*", "*forward-port:f"])
def test_a_pattern_holds_however_it_is_spelt(settings, line):
    assert is_known(settings(line, ports="port.py:f", known_failures="list.txt"))
    only_the_library = "qwen3-base-dp=2,tp=2-*-hyper_parallel"
    assert not is_known(settings(only_the_library, ports="port.py:f", known_failures="list.txt"))


@pytest.mark.parametrize(
    "line",
    [
        "qwen3-*-tp=2-forward",
        "qwen3-base-tp=2-foward",
        "qwen3-base-pt=2-forward",
        "qwen3 / base / tp=2 / forward",
        f"test_case[{CASE}]",
        f'"{CASE}"',
        f"{CASE},",
        f"{CASE} since March",
        f"{CASE}-port.py",
        f"{CASE}-port.py:f {CASE}-port.py:g",
        f"{CASE}\N{ZERO WIDTH SPACE}",
        "<<<<<<< HEAD",
    ],
)
def test_a_line_that_could_guard_nothing_is_a_usage_error(settings, line):
    with pytest.raises(pytest.UsageError, match="line 2 "):
        settings(f"# ours\n{line}\n", passing="list.txt")


def test_an_update_keeps_comments_in_place_and_adds_no_second_spelling(settings, tmp_path):
    lines = ["# ours", f"{CASE}-./port.py:f  # slow", "# about tp=4", "qwen3-base-tp=4-step", "# the end"]
    passing = settings("\n".join(lines), ports="port.py:f", passing="list.txt").passing
    passing.add([f"{CASE}-port.py:f", "qwen3-base-tp=2-step"])
    assert (tmp_path / "list.txt").read_text().splitlines() == [
        *lines[:2],
        "qwen3-base-tp=2-step",
        *lines[2:],
    ]


def test_the_released_list_opens_whole(settings):
    stored = ROOT / "fixtures/passing.txt"
    ids = {line for line in stored.read_text().splitlines() if not line.startswith("#")}
    assert settings(families="all", passing=str(stored)).passing.ids == ids


def test_an_empty_recipe_option_is_not_the_built_in_recipe(settings):
    with pytest.raises(pytest.UsageError, match="no such file"):
        settings(recipe="")


def test_a_snapshot_serves_other_spellings_of_its_port_and_model(settings, tmp_path):
    def path(port, model):
        return snapshot_path(tmp_path, select_cases(settings(ports=port))[0], model)

    (stored := path("./port.py:f", "model/")).parent.mkdir(parents=True)
    stored.touch()
    assert path("port.py:f", "./model") == stored != path("mine/port.py:f", "model")


def test_a_misspelt_ini_key_is_a_usage_error(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.pytest.ini_options]\nhp-passing = "passing.txt"')
    run = run_pytest(NO_CASE, cwd=tmp_path)
    assert (run.code, "did you mean hp_passing?" in run.output) == (pytest.ExitCode.USAGE_ERROR, True)


def test_an_ini_value_ends_at_its_comment_and_an_earlier_report_is_replaced(tmp_path):
    (tmp_path / "pytest.ini").write_text(
        "[pytest]\nhp_report = run #1  # for CI\nhp_meshes =\n  tp=2 ; fast\n"
    )
    (folder := tmp_path / "run #1").mkdir()
    write_report(folder, [], complete=True)
    run = run_pytest(NO_CASE, cwd=tmp_path, report=False)
    assert json.loads((folder / "report.json").read_text())["complete"] is False, run.output


@pytest.mark.parametrize(
    ("option", "name"),
    [
        ("--hp-report", "index.html"),
        ("--hp-report", "report.json"),
        ("--hp-cov", "coverage.xml"),
        ("--hp-cov", "html/index.html"),
    ],
)
def test_a_users_file_in_an_output_folder_is_not_overwritten(tmp_path, option, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"mine": 1}')
    run = run_pytest(f"{NO_CASE} {option} .", cwd=tmp_path, report=False)
    assert (run.code, "would be overwritten" in run.output) == (pytest.ExitCode.USAGE_ERROR, True)
    assert (tmp_path / name).read_text() == '{"mine": 1}'
