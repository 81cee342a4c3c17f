import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from conformance.plugin.coverage_run import CoverageRun
from conformance.report.coverage_table import CoveragePlan, coverage_lines, read_lines, under_floors
from conformance.report.ownership import in_the_way_of_coverage
from tests.running import environment

BRANCHES = """\
import sys

if sys.argv[1] == "a":
    taken = "a"
elif sys.argv[1] == "b":
    taken = "b"
else:
    taken = "neither"
"""
WRITES_A_REPORT = """\
from pathlib import Path
from conformance.report.coverage_table import CoveragePlan, write_coverage
write_coverage(CoveragePlan(Path("out"), {"mine": Path(__file__)}, None, {}), {})
print("written")
"""


@pytest.fixture
def measure(tmp_path):
    """Runs the package once for each word, each time in a process of its own."""
    package = tmp_path / "mine"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "branches.py").write_text(BRANCHES)

    def measured(words, floors):
        run = CoverageRun(CoveragePlan(tmp_path / "out", {"mine": package}, None, floors))
        variables = {
            name: value for name, value in environment(**run.variables()).items() if value is not None
        }
        try:
            for word in words:
                command = [sys.executable, package / "branches.py", word]
                subprocess.run(command, env=variables, check=True)
            settings = Path(variables["COVERAGE_PROCESS_START"])
            settings.with_name("data.killed").write_bytes(b"half a save")
            return run.write()
        finally:
            run.close()

    return measured


def test_processes_add_up_and_a_half_saved_one_counts_for_nothing(measure, tmp_path):
    tables = measure("ab", {})
    assert in_the_way_of_coverage(tmp_path / "out") is None
    assert coverage_lines(tables)[1].split() == ["mine/branches.py", "6", "83.3%", "-", "83.3%"]
    lines = ElementTree.parse(tmp_path / "out/coverage.xml").iter("line")
    assert [line.get("number") for line in lines if line.get("hits") == "0"] == ["8"]


def test_a_share_just_under_its_floor_is_not_rounded_up_to_it(measure):
    tables = measure("b", {"module": 66.7, "package": 66.6})
    assert under_floors(tables) == ["the module mine/branches.py is 66.6% covered, under its floor of 66.7%"]


def test_a_source_that_is_no_python_is_named(measure, tmp_path):
    (tmp_path / "mine/broken.py").write_text("def (")
    with pytest.raises(ValueError, match=r"broken\.py"):
        measure("a", {})


def test_the_users_name_for_the_data_file_does_not_draw_the_data_away(measure, tmp_path, monkeypatch):
    monkeypatch.setenv("COVERAGE_FILE", str(tmp_path / "users"))
    assert measure("ab", {})["modules"][0]["conformance"] == 83.3
    assert not list(tmp_path.glob("users*"))


def test_an_outer_run_keeps_the_lines_of_a_process_that_writes_the_report(tmp_path):
    script = tmp_path.resolve() / "script.py"
    script.write_text(WRITES_A_REPORT)
    (tmp_path / "outer.ini").write_text("[run]\ninclude = script.py")
    variables = {name: value for name, value in environment().items() if not name.startswith("COVERAGE_")}
    variables["COVERAGE_PROCESS_START"] = "outer.ini"
    subprocess.run([sys.executable, script], cwd=tmp_path, env=variables, check=True)
    assert read_lines(tmp_path.glob(".coverage*"), tmp_path) == {str(script): {1, 2, 3, 4}}
