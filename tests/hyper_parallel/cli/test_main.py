import json
import tomllib
from pkgutil import resolve_name

import pytest
import transformers

from conformance.plan.meshes import parse_mesh
from hyper_parallel import parallelize
from hyper_parallel.recipes.loader import load_recipe
from tests.models import mesh_of, small_model
from tests.running import ROOT, run_pytest

FOLDERS = ROOT / "fixtures/model_folders"


@pytest.fixture
def command(capsys):
    main = resolve_name(
        tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]["hyper-parallel"]
    )

    def run(*arguments):
        code, printed = main(list(map(str, arguments))), capsys.readouterr()
        return code, printed.err if code == 2 else json.loads(
            printed.out
        ) if "--json" in arguments else printed.out

    return run


def test_inspect_tells_weights_from_pointers(command):
    code, found = command("inspect", FOLDERS / "sharded", "--json")
    assert (code, len(set(found["checkpoint"]["weight_map"].values()))) == (0, 2)
    code, text = command("inspect", FOLDERS / "lfs_shards")
    assert code == 1
    assert "Git-LFS pointer: model-00001-of-00002.safetensors" in text


def test_inspect_names_a_truncated_file(command, tmp_path):
    whole = (FOLDERS / "single_file/model.safetensors").read_bytes()
    (tmp_path / "model.safetensors").write_bytes(whole[:-1])
    code, text = command("inspect", tmp_path)
    assert (code, "model.safetensors: missing or not whole" in text) == (1, True)


def test_diff_classifies_what_a_switch_adds(command, tmp_path):
    for name, bias in (("plain", False), ("biased", True)):
        transformers.Qwen3Config(num_hidden_layers=1, attention_bias=bias).save_pretrained(tmp_path / name)
    assert command("diff", tmp_path / "plain", tmp_path / "plain/config.json") == (0, "no differences\n")
    code, differences = command("diff", tmp_path / "plain", tmp_path / "biased", "--json")
    assert code == 1
    assert {each["path"]: each["category"] for each in differences} == {
        "config.attention_bias": "hf_component_custom_model",
        **{f"parameters.model.layers.0.self_attn.{name}_proj.bias": "model_adapter" for name in "qkvo"},
    }


@pytest.mark.parametrize(
    "config", [None, "{", '{"model_type": "none"}', '{"model_type": "qwen3", "head_dim": -1}']
)
def test_a_bad_folder_exits_with_2_and_is_named(command, tmp_path, config):
    if config:
        (tmp_path / "config.json").write_text(config)
    code, error = command("scaffold", tmp_path)
    assert code == 2
    assert str(tmp_path) in error


@pytest.mark.parametrize(
    ("model_type", "left_whole"),
    [("olmo2", set()), ("gpt_oss", set()), ("git", {"git.image_encoder"})],
)
def test_scaffold_says_what_it_leaves_whole(command, tmp_path, model_type, left_whole):
    code, made = command("scaffold", model_type, "--json")
    assert (code, set(made["left_whole"])) == (bool(left_whole), left_whole)
    (tmp_path / "recipe.yaml").write_text(command("scaffold", model_type)[1])
    assert load_recipe(tmp_path / "recipe.yaml").model_dump(mode="json", exclude_unset=True) == made["recipe"]


def test_plan_infers_the_recipe_that_scaffold_writes(command, tmp_path):
    (tmp_path / "recipe.yaml").write_text(command("scaffold", "gpt2")[1])
    code, planned = command("plan", "gpt2", "--json", "--mesh", "fsdp=2,tp=2")
    assert (code, planned["parameters"]["transformer.h.0.attn.c_attn.weight"]["layout"]) == (
        0,
        ["fsdp", "tp"],
    )
    given = command("plan", "gpt2", "--json", "--mesh", "fsdp=2,tp=2", "--recipe", tmp_path / "recipe.yaml")
    assert given == (0, planned)


def test_a_scaffolded_recipe_refuses_the_axes_that_cant_be_proved(command, tmp_path):
    transformers.BloomConfig(vocab_size=96).save_pretrained(tmp_path)
    (tmp_path / "recipe.yaml").write_text(command("scaffold", tmp_path)[1])
    recipe = load_recipe(tmp_path / "recipe.yaml")
    assert (set(recipe.refuses), recipe.layer_outputs) == ({"cp", "sp"}, 2)
    code, answer = command("plan", tmp_path, "--mesh", "cp=2", "--recipe", tmp_path / "recipe.yaml")
    assert (code, "the recipe refuses cp" in answer) == (1, True)


@pytest.mark.parametrize("model_type", ["starcoder2", "granitemoe"])
def test_a_new_family_passes_with_no_python_written(command, tmp_path, model_type):
    code, recipe = command("scaffold", model_type)
    assert code == 0
    (tmp_path / "recipe.yaml").write_text(recipe)
    arguments = f"--hp-family {model_type} --hp-recipe recipe.yaml --hp-variant base --hp-mesh tp=2"
    run = run_pytest(f"{arguments} --hp-check forward,backward,step,generation", cwd=tmp_path)
    assert [case["status"] for case in run.cases] == ["passed"] * 4, run.output


def test_sp_is_read_as_the_plugin_reads_it(command, tmp_path):
    transformers.Qwen3MoeConfig(num_hidden_layers=1, num_experts=8).save_pretrained(tmp_path)
    for without in ("tp=2", "ep=2"):
        assert parse_mesh(f"{without},sp=0") == parse_mesh(without)
        planned = command("plan", tmp_path, "--json", "--mesh", f"{without},sp=0")
        assert planned == command("plan", tmp_path, "--json", "--mesh", without)
    with pytest.raises(ValueError, match="sp is 0 or 1") as caught:
        parse_mesh("tp=2,sp=2")
    code, error = command("plan", tmp_path, "--mesh", "tp=2,sp=2")
    assert (code, str(caught.value) in error) == (2, True)


def parallelize_with_sp_2():
    with pytest.raises(ValueError, match="sp=2 is not True or False"):
        parallelize(small_model(), mesh_of("tp=2"), sp=2)


def test_the_library_takes_no_size_for_sp_either(ranks):
    ranks(2).run(parallelize_with_sp_2)


def test_the_published_schema_is_current(command):
    assert command("schema", "--json") == (0, json.loads((ROOT / "docs/recipe.schema.json").read_text()))
