import json
import shlex
import shutil

import pytest

import conformance
from conformance.plugin.settings.model_configs import find_config
from tests.running import ROOT, port, run_pytest

CONFIGS = ROOT / "fixtures/configs"
LLAMA = CONFIGS / "llama-3.1-70b.json"
PORTS = ROOT / "tests/conformance/families/rotary_ports.py"
ONE_CASE = "--hp-variant base --hp-mesh tp=2 --hp-check forward"


def statuses(run):
    return {case["port"].partition(":")[2]: case["status"] for case in run.cases}


@pytest.mark.parametrize(
    ("name", "fault"),
    [("llama-3.1-70b", "ignores_llama3_scaling"), ("phi-3-mini-128k", "ignores_the_long_factors")],
)
def test_a_fault_that_needs_the_kept_structure_fails_and_its_twin_passes(name, fault):
    ports = [f"--hp-port={PORTS}:{each}" for each in (fault, "rebuilds_the_tables")]
    run = run_pytest(f"--hp-shrink {CONFIGS / name}.json {ONE_CASE}", *ports)
    assert statuses(run) == {fault: "failed", "rebuilds_the_tables": "passed"}, run.output
    rerun = shlex.split(run.only(status="failed")["finding"]["rerun"])
    assert (rerun[-2:], "--hp-family" in rerun) == (["--hp-shrink", f"{CONFIGS / name}.json"], False)


def test_a_run_says_what_was_shrunk_and_keeps_snapshots_of_its_own(tmp_path):
    (tmp_path / "model").mkdir()
    shutil.copy(LLAMA, tmp_path / "model/config.json")
    case = "--hp-variant base --hp-mesh tp=2 --hp-check inventory --hp-snapshots facts"
    run = run_pytest(
        f"--hp-shrink model {case} --snapshot-update --hp-report out", cwd=tmp_path, report=False
    )
    assert "shrunk model (llama): 70,553,706,496 -> " in run.output
    assert "num_hidden_layers: 80 -> 2" in run.output
    assert "What was shrunk" in (tmp_path / "out/index.html").read_text()
    first = json.loads((tmp_path / "out/report.json").read_text())["shrunk"]
    assert {"name": "num_key_value_heads", "from": 8, "to": 4} in first["fields"]
    assert [path.name for path in tmp_path.glob("facts/llama/*/*")] == ["base-tp=2-shrunk=model.json"]

    again = run_pytest(f"--hp-shrink model/config.json {case}", cwd=tmp_path)
    assert (again.code, again.report["shrunk"]["config"]) == (0, first["config"]), again.output


def test_the_list_says_when_a_mesh_divides_only_the_original():
    run = run_pytest(f"--hp-shrink {LLAMA} --hp-mesh tp=8 --hp-list", report=False)
    assert "tp=8 divides only the original's num_key_value_heads;" in run.output


@pytest.fixture
def custom(tmp_path):
    """Its code leaves a file when it runs."""
    folder = shutil.copytree(CONFIGS / "custom_code", tmp_path / "custom")
    with (folder / "configuration_heron.py").open("a") as source:
        source.write(f"\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n")
    return folder


def test_custom_code_runs_only_if_it_is_trusted(custom):
    with pytest.raises(ValueError, match=r"has not been run.*add trust_remote_code=True"):
        conformance.assert_conforms(port("manual_tp:ManualTP"), shrink=custom)
    assert not (custom.parent / "ran").exists()

    arguments = f"--hp-shrink {custom} --hp-trust-remote-code {ONE_CASE},backward"
    run = run_pytest(arguments, f"--hp-port={port('manual_tp:ManualTP')}")
    assert [case["status"] for case in run.cases] == ["passed", "passed"], run.output
    assert (custom.parent / "ran").exists()
    config = run.report["shrunk"]["config"]
    assert (config["num_hidden_layers"], config["mixer_every"], config["mixer_width"]) == (3, 3, 48)


def test_transformers_own_type_stands_in_for_code_that_is_not_trusted(custom):
    values = json.loads((custom / "config.json").read_text()) | {"model_type": "llama"}
    (custom / "config.json").write_text(json.dumps(values))
    run = run_pytest(f"--hp-shrink {custom} {ONE_CASE}")
    assert (run.code, "this is transformers' own llama" in run.output) == (0, True), run.output
    assert not (custom.parent / "ran").exists()


@pytest.mark.parametrize(
    ("arguments", "text", "message"),
    [
        ("--hp-model config.json", "{}", "--hp-shrink judges a small model"),
        ("--hp-model .", '{"model_type": "llama"}', "--hp-shrink judges a small model"),
        ("--hp-shrink . --hp-model .", "{}", "give one of them"),
        ("--hp-shrink .", '{"model_type": "llama",}', "line 1 column 24"),
        ("--hp-shrink .", '{"model_type": "lama"}', "no causal language model of type 'lama'"),
        ("--hp-shrink .", '{"model_type": "llama", "num_hidden_layers": 1000000}', "up to 1,000 layers"),
        ("--hp-shrink .", '{"model_type": "llama", "hidden_size": "wide"}', "hidden_size"),
    ],
)
def test_bad_input_is_a_usage_error_that_names_the_cause(tmp_path, arguments, text, message):
    (tmp_path / "config.json").write_text(text)
    run = run_pytest(arguments, cwd=tmp_path, report=False)
    assert (run.code, message in run.output) == (pytest.ExitCode.USAGE_ERROR, True), run.output


def test_a_checkpoint_that_is_too_large_points_to_shrinking(tmp_path):
    shutil.copy(CONFIGS / "deepseek-v3.json", tmp_path / "config.json")
    (tmp_path / "model.safetensors").touch()
    run = run_pytest(f"--hp-model {tmp_path} {ONE_CASE}")
    assert "--hp-shrink judges a small model" in run.only(status="refused")["reason"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_like_a_clean_one(tmp_path, encoding):
    (saved := tmp_path / "config.json").write_text(LLAMA.read_text(), encoding, newline="\r\n")
    assert find_config("config.json", saved).values == json.loads(LLAMA.read_text())


def test_a_file_that_is_too_large_for_a_config_is_not_read(tmp_path):
    (weights := tmp_path / "model.safetensors").write_bytes(bytes(2**20 + 1))
    with pytest.raises(ValueError, match="a config may have 1 MiB"):
        find_config(weights.name, weights)
