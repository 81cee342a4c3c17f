import json
import shutil

import pytest

from tests.running import ROOT, run_pytest, with_ports

SELECTION = "--hp-family qwen3 --hp-variant base --hp-check inventory,generation --hp-snapshots snapshots"


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.json")}


@pytest.fixture
def snapshots(tmp_path):
    return shutil.copytree(ROOT / "fixtures/snapshots", tmp_path / "snapshots")


def test_missing_and_changed_snapshots_fail_and_reformatted_ones_pass(snapshots):
    (snapshots / "qwen3/inventory/base-tp=2.json").unlink()
    changed = snapshots / "qwen3/inventory/switches-tp=2.json"
    changed.write_text(changed.read_text().replace("Shard(1)", "Shard(0)"))
    resaved = snapshots / "qwen3/generation/base-tp=2.json"
    text = json.dumps(json.loads(resaved.read_text()), indent=4)
    resaved.write_text(text, encoding="utf-8-sig", newline="\r\n")

    merged = snapshots / "qwen3/generation/switches-tp=2.json"
    first_key = next(iter(json.loads(merged.read_text())))
    merged.write_text(merged.read_text().replace("{", f'{{"{first_key}": "theirs",', 1))

    run = run_pytest(f"{SELECTION} --hp-variant switches --hp-mesh tp=2", cwd=snapshots.parent)

    assert run.only(check="generation", variant="base")["status"] == "passed"
    assert "theirs" in run.only(check="generation", variant="switches")["finding"]["message"]
    missing, differing = (
        run.only(check="inventory", variant=name)["finding"] for name in ("base", "switches")
    )
    assert missing["kind"] == differing["kind"] == "snapshot"
    assert "no snapshot" in missing["message"]
    assert "down_proj" in differing["message"]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_update_writes_its_own_snapshots_and_leaves_the_others(snapshots, workers):
    before = contents(snapshots)
    (snapshots / "qwen3/inventory/base-tp=2.json").unlink()
    (snapshots / "qwen3/generation/base-tp=2.json").write_text("{}")
    run = run_pytest(f"{SELECTION} --hp-mesh tp=2 --snapshot-update -n {workers}", cwd=snapshots.parent)
    assert run.code == 0, run.output
    assert contents(snapshots) == before


def test_an_update_cannot_bless_a_wrong_port(tmp_path):
    ports = with_ports("faulty_generation:AttendsToLeftPadding")
    run = run_pytest(f"{SELECTION} --hp-mesh tp=2 --snapshot-update", *ports, cwd=tmp_path)
    assert run.only(check="generation")["status"] == "failed"
    assert [path.parts[1] for path in contents(tmp_path / "snapshots")] == ["inventory"]
