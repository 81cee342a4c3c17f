import copy

import pytest
import torch
import transformers

import hyper_parallel
from hyper_parallel import from_pretrained, load_checkpoint, parallelize, save_checkpoint, save_pretrained
from tests.models import assert_close, assert_same_gradients, labelled, mesh_of, small_batch, small_model
from tests.running import ROOT

OWN = "tests.hyper_parallel.recipes.own_parts"
FUSED = ROOT / "examples/recipes/fused.yaml"
ROUTED = "hyper_parallel.distributed.expert_parallel.blocks.split_routed"
MLP = "{match: '*.mlp', style: mlp}"


def written(folder, *entries):
    (folder / "recipe.yaml").write_text(f"plan_overrides: [{', '.join(entries)}]")
    return folder / "recipe.yaml"


def replacing(match, factory, more=""):
    return f"{{match: '{match}', replace_module: {{_target_: {OWN}.{factory}}}{more}}}"


def error_and_change(path):
    model = small_model(tie_word_embeddings=True)
    before = [(name, module, dict(vars(module))) for name, module in model.named_modules()]
    with pytest.raises(ValueError, match="recipe=") as caught:
        parallelize(model, mesh_of("tp=2"), path)
    after = [(name, module, dict(vars(module))) for name, module in model.named_modules()]
    return str(caught.value), [(*each[:2], list(each[2])) for each in before] != [
        (*each[:2], list(each[2])) for each in after
    ]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([replacing("*.mlp", "scaeld")], f"the nearest is '{OWN}.scaled'"),
        ([replacing("*.mlp", "scaled, facter: 2")], "no argument 'facter'; the nearest is 'factor'"),
        ([replacing("*.mlp", "scaled, module: 2")], "a recipe can't set it"),
        ([replacing("*.mlp", "unmarked")], "not marked"),
        ([replacing("*.mlp", "nothing")], "returned NoneType"),
        ([replacing("lm_head", "scaled_copy")], "tied to that of model.embed_tokens"),
        ([replacing("*.mlp", "scaled", ", when: pt")], "there is no axis 'pt'"),
        ([replacing("*.mlp", "scaled"), MLP], "two roles"),
        ([replacing("*.0.mlp", "scaled"), "{match: '*.1.mlp', style: attention}"], "lacks head_dim"),
        (["{match: '*.mlp', replace_modul: {_target_: a.b}}"], "the nearest is 'replace_module'"),
        (["{match: '*.mlp', replace_module: {target: a.b}}"], "_target_: Field required"),
        (
            [f"{{match: '*.mlp', style: head, local_compute_fn: {{_target_: {OWN}.gated_product}}}}"],
            "not a Linear",
        ),
        (["{match: '*.mlp', layouts: {up_proj.wieght: [tp, None]}}"], "the nearest is 'up_proj.weight'"),
        (["{match: '*.mlp', layouts: {up_proj.weight: [tp]}}"], "has 2 dimensions"),
        (["{match: '*.mlp', layouts: {up_proj.weight: [tp, None]}}"], "gate_proj.weight has no role"),
        (["{match: '*.mlp', replace_module: {_target_: hyper_parallel.components.rms_norm}}"], "no RMSNorm"),
        (
            [f"{{match: '*.mlp', local_compute_fn: {{_target_: {ROUTED}}}}}"],
            "no mixture of experts",
        ),
    ],
)
def test_a_wrong_entry_is_named_and_undoes_the_replacements(ranks, tmp_path, entries, message):
    for error, has_changed in ranks(2).run(error_and_change, written(tmp_path, *entries)):
        assert message in error
        assert not has_changed


def labels_of_mlps(path, mesh):
    model = parallelize(small_model(), mesh_of(mesh), path)
    return [getattr(layer.mlp, "label", None) for layer in model.model.layers]


def test_when_decides_whether_a_factory_runs_and_it_gets_its_place(ranks, tmp_path):
    path = written(
        tmp_path,
        replacing("*.mlp", "labelled_by_place", ", when: tp"),
        replacing("*.mlp", "scaled, label: 1e-6", ", when: fsdp"),
    )
    assert ranks(2).run(labels_of_mlps, path, "tp=2")[0] == [f"model.layers.{n}.mlp on 2" for n in (0, 1)]
    assert ranks(2).run(labels_of_mlps, path, "fsdp=2")[0] == [1e-6] * 2
    assert ranks(2).run(labels_of_mlps, path, "dp=2")[0] == [None] * 2


def train_beside_the_reference(path, factor):
    reference = small_model("llama", mlp_bias=True, intermediate_size=83)
    model = parallelize(copy.deepcopy(reference), mesh_of("tp=2"), path, validate=True)
    for layer in reference.model.layers:
        layer.mlp.down_proj.register_forward_pre_hook(lambda _, args: args[0] * factor)
    losses = [each(**labelled("right-padded")).loss for each in (model, reference)]
    assert_close(*losses)
    sum(losses).backward()
    assert_same_gradients(model, reference)
    return model.model.layers[0].mlp.down_proj.weight.to_local().shape


COLUMNS = "gate_proj.weight: [tp, None], gate_proj.bias: [tp], up_proj.weight: [tp, null], up_proj.bias: [tp]"


@pytest.mark.parametrize(
    ("entries", "factor"),
    [
        (
            [
                f"{{match: '*.mlp', style: mlp, "
                f"local_compute_fn: {{_target_: {OWN}.gated_product, factor: 3}}}}"
            ],
            3,
        ),
        ([f"{{match: '*.mlp', layouts: {{{COLUMNS}, down_proj.weight: [None, tp]}}}}"], 1),
        (
            [
                "{match: '*.up_proj', layouts: {weight: [tp, None], bias: [tp]}}",
                "{match: '*.down_proj', layouts: {weight: [None, tp], bias: [None]}}",
            ],
            1,
        ),
    ],
)
def test_compute_functions_and_layouts_give_the_references_gradients(ranks, tmp_path, entries, factor):
    assert ranks(2).run(train_beside_the_reference, written(tmp_path, *entries), factor) == [
        (64, 42),
        (64, 41),
    ]


def compute_without_the_sum(path):
    model = parallelize(small_model(), mesh_of("tp=2"), path)
    with pytest.raises(RuntimeError, match="never called its output linear"):
        model(**labelled("unmasked"))


def test_a_compute_function_must_call_the_linear_that_sums(ranks, tmp_path):
    entry = f"{{match: '*.mlp', style: mlp, local_compute_fn: {{_target_: {OWN}.past_the_output}}}}"
    ranks(2).run(compute_without_the_sum, written(tmp_path, entry))


def export(path, folder):
    save_pretrained(parallelize(small_model(), mesh_of("tp=2"), path), folder)


def refuse_to_export(path, folder):
    with pytest.raises(NotImplementedError, match="weight_map"):
        export(path, folder)
    return folder.exists()


def test_a_wrapper_exports_under_transformers_names_and_unknown_weights_do_not(ranks, tmp_path):
    ranks(2).run(export, written(tmp_path, replacing("*.mlp", "scaled")), tmp_path / "model")
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model").state_dict()
    torch.testing.assert_close(saved, small_model().state_dict(), rtol=0, atol=0)
    path = written(tmp_path, replacing("*.mlp", "scaled_copy"))
    assert ranks(2).run(refuse_to_export, path, tmp_path / "other") == [False, False]


def train_across_recipes(folder):
    """Fused on tp, then plain on fsdp, then fused again, beside three steps of the reference."""
    reference, mesh = small_model(attention_bias=True), mesh_of("tp=2")
    reference.save_pretrained(folder / "model")
    torch.distributed.barrier()
    models = [
        from_pretrained(folder / "model", mesh, FUSED),
        parallelize(small_model(attention_bias=True), mesh_of("fsdp=2")),
        parallelize(small_model(attention_bias=True), mesh, FUSED),
    ]
    assert models[0].model.layers[0].self_attn.qkv_proj.weight.to_local().shape == (64, 64)
    own = torch.optim.SGD(reference.parameters(), lr=0.1, momentum=0.9)
    for step, model in enumerate(models):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        if step:
            load_checkpoint(folder / "state", model, optimizer)
        hyper_parallel.train_step(model, labelled("right-padded"))
        optimizer.step()
        save_checkpoint(folder / "state", model, optimizer)
        own.zero_grad()
        reference(**labelled("right-padded")).loss.backward()
        own.step()
    logits = [each(**small_batch("unmasked")).logits for each in (models[-1], reference)]
    torch.testing.assert_close(*logits, rtol=0, atol=1e-4)  # the reference rounds to float32 in its norms


def test_a_checkpoint_moves_between_fused_and_plain_recipes(ranks, tmp_path):
    ranks(2).run(train_across_recipes, tmp_path)


def test_a_factory_must_take_what_it_is_given():
    with pytest.raises(ValueError, match="must take the keywords module, module_fqn, context"):
        hyper_parallel.module_replacement(lambda module: module)
