import pytest

from tests.running import port, run_pytest, with_ports

SELECTION = "--hp-family qwen3 --hp-variant base --hp-mesh tp=2 --hp-check forward,backward"
SELECTION += " --hp-known-failures known.txt"
ENTRIES = """
# Saved on Windows.
*-backward-*:SkipsTheHeadNormSum @ *k_norm.weight\t# not summed yet
qwen3-*-forward-*
llama-*
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "known.txt").write_text(ENTRIES, encoding="utf-8-sig", newline="\r\n")
    return tmp_path


@pytest.mark.parametrize(("more", "code"), [("-n 2", 0), ("--hp-strict", 1)])
def test_a_listed_failure_is_expected_and_a_stale_entry_is_flagged(folder, more, code):
    run = run_pytest(f"{SELECTION} {more}", *with_ports("faulty_tp:SkipsTheHeadNormSum"), cwd=folder)
    known = run.only(check="backward")
    assert (run.code, known["status"], known["finding"]) == (code, "xfailed", None)
    assert known["reason"].startswith("not summed yet")
    assert run.report["stale_known_failures"] == ["line 4: qwen3-*-forward-*"]
    assert "STALE" in run.output
    assert "match no case of this run: line 5" in run.output


@pytest.mark.parametrize("entry", ["qwen3-* @model.norm", "qwen3 / base / tp=2 / forward", "qwen3"])
def test_an_entry_that_could_never_match_is_a_usage_error(folder, entry):
    (folder / "known.txt").write_text(f"# ours\n{entry}\n")
    run = run_pytest(SELECTION, cwd=folder)
    assert (run.code, "line 2 is not like" in run.output) == (pytest.ExitCode.USAGE_ERROR, True)


def test_a_fault_elsewhere_in_a_listed_case_fails(folder):
    (folder / "known.txt").write_text("* @ *k_norm.weight")
    run = run_pytest(SELECTION, *with_ports("faulty_tp:SkipsTheMlpInputSum"), cwd=folder)
    assert run.only(check="backward", port=port("faulty_tp:SkipsTheMlpInputSum"))["status"] == "failed"
