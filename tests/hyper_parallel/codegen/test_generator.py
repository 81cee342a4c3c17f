import ast
import inspect
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.models.qwen3 import modeling_qwen3

from hyper_parallel.cli.main import main
from hyper_parallel.codegen.files import import_generated, write_folder
from tests.hyper_parallel.distributed.adapters.comparing import adapted, same_logits
from tests.models import assert_close, mesh_of, small_batch, small_model
from tests.running import ROOT, run_pytest

OWN = "tests.hyper_parallel.recipes.own_parts"
HOSTILE = '\')\nimport os; os._exit(3)  # """ {x} \\ é'


def generate(folder, recipe, output="out"):
    small_model().config.save_pretrained(folder / "model")
    (folder / "recipe.yaml").write_text(
        recipe if isinstance(recipe, str) else json.dumps({"plan_overrides": recipe})
    )
    arguments = [folder / "model", "--recipe", folder / "recipe.yaml", "--output", folder / output]
    assert main(["codegen", "generate", *map(str, arguments)]) == 0
    return folder / output


@pytest.fixture(scope="module")
def fused(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("fused"), (ROOT / "examples/recipes/fused.yaml").read_text())


def test_the_file_keeps_the_licence_renders_kernel_users_and_imports_the_rest(fused):
    text = (fused / "modeling_qwen3.py").read_text()
    classes = {node.name for node in ast.parse(text).body if isinstance(node, ast.ClassDef)}
    assert text.startswith(inspect.getsource(modeling_qwen3).partition("\n\n")[0])
    assert "Apache License" in text
    assert ("FusedQKVAttention" in classes, "FusedGateUpMLP" in classes) == (True, False)
    assert "sum_over_tp(self.o_proj, " in text
    assert "+        self.mlp = replace_mlp(Qwen3MLP(config))" in (fused / "modeling_qwen3.diff").read_text()


def test_generating_twice_gives_the_same_bytes(fused):
    again = generate(fused.parent, (fused.parent / "recipe.yaml").read_text(), "again")
    assert contents_of(again) == contents_of(fused)
    assert len(list(again.iterdir())) == 3


def contents_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize(
    ("is_generated", "name", "message"),
    [
        (False, "modeling_qwen3.py", "was not written by codegen"),
        (False, "manifest.json", "was not written by codegen"),
        (True, "modeling_qwen3.py", "has been edited"),
    ],
)
def test_a_users_file_is_not_overwritten(fused, tmp_path, is_generated, name, message):
    if is_generated:
        shutil.copytree(fused, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_text('{"mine": 1}')
    before = contents_of(tmp_path)
    with pytest.raises(ValueError, match=f"{name} {message}"):
        write_folder(tmp_path, small_model(), None, {"tp": 2})
    assert contents_of(tmp_path) == before


def test_a_folder_is_generated_again_only_for_its_own_model(fused, tmp_path):
    shutil.copytree(fused, tmp_path, dirs_exist_ok=True)
    with pytest.raises(ValueError, match=r"modeling_qwen3\.py was generated from another model"):
        write_folder(tmp_path, small_model("llama"), None, {"tp": 2})
    file = tmp_path / "modeling_qwen3.py"
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    write_folder(tmp_path, small_model(), None, {"tp": 2})
    assert "FusedQKVAttention" not in file.read_text()


def test_a_generated_class_does_not_load_with_its_fused_weights_drawn_at_random(fused, tmp_path):
    kind = import_generated(fused).Qwen3ForCausalLM
    small_model().save_pretrained(tmp_path / "plain")
    with pytest.raises(ValueError, match=r"can't make .*qkv_proj\.weight"):
        kind.from_pretrained(tmp_path / "plain")
    (own := kind(small_model().config)).save_pretrained(tmp_path / "own")
    assert_close(kind.from_pretrained(tmp_path / "own").state_dict(), own.state_dict())


def parallelize_with_hooks(folder):
    parallelize, model = import_generated(folder).parallelize, small_model()
    model.model.norm.register_forward_hook(lambda module, args, output: 2 * output)
    with pytest.raises(ValueError, match=r"model\.norm has a hook"):
        parallelize(model, mesh_of("tp=2"))
    (model := small_model())(**small_batch("unmasked"), output_hidden_states=True)
    model.enable_input_require_grads()
    parallelize(model, mesh_of("tp=2"))


def test_a_users_hook_is_not_dropped_and_transformers_own_are_no_obstacle(ranks, fused):
    ranks(2).run(parallelize_with_hooks, fused)


def adapt_the_linears_that_sum(folder):
    model = import_generated(folder).parallelize(small_model(), mesh_of("tp=2"))
    model, plain = (adapted(each, target_modules=["o_proj", "down_proj"]) for each in (model, small_model()))
    same_logits(model, plain)


def test_an_adapter_hides_no_written_sum(ranks, fused):
    ranks(2).run(adapt_the_linears_that_sum, fused)


def logits_agree(folder):
    model = import_generated(folder).parallelize(small_model(), mesh_of("tp=2"))
    found, expected = (each(**small_batch("unmasked")).logits for each in (model, small_model()))
    return torch.allclose(found, expected, atol=1e-4)


def test_the_written_boundary_is_the_one_that_runs(ranks, fused, tmp_path):
    text = (fused / "modeling_qwen3.py").read_text()
    (tmp_path / "modeling_qwen3.py").write_text(text.replace("sum_over_tp(self.o_proj, ", "self.o_proj("))
    assert ranks(2).run(logits_agree, fused) == [True, True]
    assert ranks(2).run(logits_agree, tmp_path) == [False, False]


def test_a_recipes_values_stay_values(tmp_path):
    target = {"_target_": f"{OWN}.scaled", "factor": 1, "label": HOSTILE}
    rest = {"match": HOSTILE, "optional": True, "style": "mlp"}
    module = import_generated(generate(tmp_path, [{"match": "*.mlp", "replace_module": target}, rest]))
    model = module.Qwen3ForCausalLM(small_model().config)
    assert (model.model.layers[0].mlp.label, module.PLAN_OVERRIDES) == (HOSTILE, [rest])


def test_a_factorys_locals_imports_and_constants_reach_the_file(tmp_path):
    target = {"_target_": f"{OWN}.computed", "squared": 9}
    folder = generate(tmp_path, [{"match": "*.mlp", "replace_module": target}])
    mlp = import_generated(folder).Qwen3ForCausalLM(small_model().config).model.layers[0].mlp
    assert (mlp.factor, mlp.label) == (3.0, "a constant")


def left_for_run_time(folder):
    model = import_generated(folder).parallelize(small_model(), mesh_of("tp=2"))
    assert_close(*(each(**small_batch("unmasked")).logits for each in (model, small_model())))
    return type(model.model.layers[0].mlp).__name__


@pytest.mark.parametrize(
    ("match", "factory", "reason"),
    [
        ("*.mlp", "scaled_copy", "does more than call a class"),
        ("*.mlp", "labelled_by_place", "reads module_fqn"),
        ("*.mlp", "with_an_object_default", "the default of label"),
        ("*.mlp", "labelled_by_closure", "label can't be imported"),
        ("*.0.mlp", "scaled", "model.layers.1.mlp is built by the same line"),
    ],
)
def test_what_cannot_be_written_is_listed_and_still_happens(ranks, tmp_path, match, factory, reason):
    folder = generate(tmp_path, [{"match": match, "replace_module": {"_target_": f"{OWN}.{factory}"}}])
    (listed,) = json.loads((folder / "manifest.json").read_text())["run_time_replacements"].values()
    assert reason in listed
    assert ranks(2).run(left_for_run_time, folder) == ["Scaled"] * 2


def test_check_names_each_kind_of_drift(tmp_path, capsys, monkeypatch):
    folder = generate(tmp_path, "plan_overrides: [{match: '*.mlp', style: mlp}]")

    def drift():
        capsys.readouterr()
        code, found = main(["codegen", "check", str(folder), "--json"]), json.loads(capsys.readouterr().out)
        assert code == bool(found["drift"])
        return found["drift"]

    file = folder / "modeling_qwen3.py"
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert drift() == []
    file.write_text(file.read_text() + "\n")
    (folder / "modeling_qwen3.diff").unlink()
    (tmp_path / "recipe.yaml").write_text("plan_overrides: [{match: '*.0.mlp', style: mlp}]")
    (copy := tmp_path / "source.py").write_text(inspect.getsource(modeling_qwen3) + "\nLATER = 1\n")
    monkeypatch.setattr(modeling_qwen3, "__file__", str(copy))
    assert drift() == [
        "the recipe has changed",
        "the source has changed",
        "modeling_qwen3.py has been edited",
        "modeling_qwen3.diff is missing",
    ]
    assert main(["codegen", "check", str(tmp_path)]) == 2


def export(folder, saved):
    model = import_generated(folder).parallelize(small_model("mixtral"), mesh_of("tp=2"))
    model.save_pretrained(saved)
    (extended := small_model("mixtral")).value_head = torch.nn.Linear(64, 1)
    with pytest.raises(ValueError, match="value_head"):
        import_generated(folder).parallelize(extended, mesh_of("tp=2"))


def test_a_generated_mixture_initialises_and_exports_as_transformers_own(ranks, tmp_path):
    small_model("mixtral").save_pretrained(tmp_path / "model")
    recipe = ROOT / "examples/recipes/fused_moe.yaml"
    assert (
        main(["codegen", "generate", str(tmp_path / "model"), f"--recipe={recipe}", f"--output={tmp_path}"])
        == 0
    )
    fresh = import_generated(tmp_path).MixtralForCausalLM(small_model("mixtral").config)
    assert fresh.model.layers[0].mlp.experts.down_proj.std().item() == pytest.approx(0.02, rel=0.1)
    ranks(2).run(export, tmp_path, tmp_path / "saved")
    assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("saved", "model")))


def test_a_recipe_that_cannot_split_the_model_writes_nothing(tmp_path):
    (tmp_path / "recipe.yaml").write_text("plan_overrides: [{match: '*.mlp', style: mlp, output: dwon_proj}]")
    assert (
        main(["codegen", "generate", "qwen3", f"--recipe={tmp_path}/recipe.yaml", f"--output={tmp_path}/out"])
        == 2
    )
    assert not (tmp_path / "out").exists()


def test_a_model_of_several_configs_is_refused(tmp_path, capsys):
    transformers.Qwen2VLConfig().save_pretrained(tmp_path)
    assert main(["codegen", "generate", str(tmp_path), "--output", str(tmp_path / "out")]) == 1
    assert "text model" in capsys.readouterr().out
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        "--hp-family qwen3,qwen3_moe,llama --hp-check inventory,backward,generation",
        "--hp-family qwen3_moe --hp-recipe examples/recipes/fused_moe.yaml --hp-check backward,checkpoint",
    ],
)
def test_generated_models_conform(arguments):
    run = run_pytest(f"{arguments} --hp-port generated --hp-variant attention_bias --hp-mesh tp=2")
    assert {case["status"] for case in run.cases} == {"passed"}, run.output
