import pytest
from torch.distributed.tensor import DTensor

from hyper_parallel import build_mesh, parallelize
from hyper_parallel.models import builtin_recipes
from hyper_parallel.recipes.loader import load_recipe
from tests.models import assert_close, small_batch, small_model


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_reads_the_same(tmp_path, encoding):
    original, saved = builtin_recipes()["qwen3"], tmp_path / "recipe.yaml"
    saved.write_text(original.read_text(), encoding=encoding, newline="\r\n")
    assert load_recipe(saved) == load_recipe(original)


def chain(link, length):
    return "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} {link.format(f'*a{n}')}\n" for n in range(length))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * 2**20 + "\n", "more than 1048576 bytes"),
        (chain("[{0}, {0}, {0}, {0}, {0}]", 20), "more than 50000 values"),
        (chain("{{<<: [{0}, {0}, {0}, {0}]}}", 14), "more than 50000 values"),
        (chain("[{0}]", 31), "more than 32 deep"),
        (chain("[{0}]", 30), "there is no key 'a0'"),
        ("[" * 100_000, "more than 32 deep"),
        ("plan_overrides: &a [*a]", "more than 32 deep"),
        ("plan_overrides: !!python/object/apply:os.getcwd []", "can't be read"),
    ],
    ids=range(8),
)
def test_a_recipe_past_a_limit_is_refused(tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        load_recipe(tmp_path / "recipe.yaml")


def test_entries_may_share_keys_through_an_alias(tmp_path):
    text = "plan_overrides: [&one {match: a, style: mlp, output: w2}, {<<: *one, match: b}]"
    (tmp_path / "recipe.yaml").write_text(text)
    entries = load_recipe(tmp_path / "recipe.yaml").plan_overrides
    assert [(entry.match, entry.output) for entry in entries] == [("a", "w2"), ("b", "w2")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("plan_overrides:\n- match: a\n  style: mlp\n  match: b", "line 4 repeats the key 'match' of line 2"),
        ("plan_overrides: []\n\n'plan_overrides': []", "line 3 repeats the key 'plan_overrides' of line 1"),
        ("plan_overrides: [{match: a, layouts: {w: [tp], w: [None]}}]", "repeats the key 'w'"),
        ("plan_overrides: [{match: a, replace_module: {_target_: f, n: 1, n: 2}}]", "repeats the key 'n'"),
        ("plan_overrides: [{<<: {match: a, match: b}, style: mlp}]", "repeats the key 'match'"),
    ],
)
def test_a_repeated_key_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        load_recipe(tmp_path / "recipe.yaml")


def error_and_damage(path):
    model = small_model(tie_word_embeddings=True)
    with pytest.raises(ValueError, match="recipe=") as caught:
        parallelize(model, build_mesh("tp=2"), path)
    return str(caught.value), any(isinstance(parameter, DTensor) for parameter in model.parameters())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("plan_overrides: [", "can't be read"),
        ("", "the file"),
        ("version: 2\nplan_overrides: []", "version"),
        ("plan_overrides: [{match: '*.mlp', style: mlp, imputs: []}]", "'imputs'; the nearest is 'inputs'"),
        ("plan_overrides: [{match: '*.ffn', style: mlp}]", "matches no module"),
        ("plan_overrides: [{match: '*layers.*.mpl', style: mlp}]", "the nearest is '*layers.*.mlp'"),
        ("plan_overrides: [{mach: '*.mlp', style: mlp}]", "plan_overrides.0: there is no key 'mach'"),
        ("plan_overides: []", "the nearest is 'plan_overrides'"),
        ("plan_overrides: [{match: a, style: atention}]", "('a'): there is no style 'atention'; the nearest"),
        ("plan_overrides: [{match: a}]", "needs the key 'style'"),
        ("plan_overrides: [{match: a, shared: [b]}]", "'shared' belongs to a style"),
        ("plan_overrides: [mlp]", "plan_overrides.0: Input should be"),
        ("plan_overrides: [{match: a, style: mlp, inputs: [1]}]", "('a'): inputs: 0: Input should be"),
        ("plan_overrides: [{match: '*.mlp', style: mlp, module_type: Qwen3Mlp}]", "nearest is 'Qwen3MLP'"),
        ("plan_overrides: [{match: '*.mlp', style: mlp, output: w2}]", "no part 'w2'"),
        ("plan_overrides: [{match: '*.self_attn', style: attention}]", "q_norm.weight has no role"),
        ("plan_overrides: [{match: lm_head, style: head}]", "are tied"),
        ("plan_overrides: [{match: '*.mlp', style: mlp}, {match: '*.0.mlp', style: mlp}]", "two roles"),
        ("plan_overrides: []\nencoder: os.path", "no EncoderParallelAdapterSpec"),
    ],
)
def test_a_wrong_recipe_is_named_and_leaves_the_model_whole(ranks, tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    for error, damaged in ranks(2).run(error_and_damage, tmp_path / "recipe.yaml"):
        assert message in error
        assert not damaged


def logits_and_split_weights(path):
    model = parallelize(small_model(), build_mesh("tp=2"), path)
    split = {
        name.split(".")[-2] for name, weight in model.named_parameters() if weight.placements[0].is_shard()
    }
    return model(**small_batch("unmasked")).logits.detach(), split


def test_a_users_recipe_splits_only_what_it_names(ranks, tmp_path):
    entry = "{match: '*.mlp', style: mlp, module_type: torch.nn.Module}"
    (tmp_path / "recipe.yaml").write_text(f"plan_overrides: [{entry}]")
    for logits, split in ranks(2).run(logits_and_split_weights, tmp_path / "recipe.yaml"):
        assert split == {"gate_proj", "up_proj", "down_proj"}
        assert_close(logits, small_model()(**small_batch("unmasked")).logits)
