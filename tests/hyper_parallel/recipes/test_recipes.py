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
        ("plan_overrides: [{match: '*.mlp', style: mlp, imputs: []}]", "imputs"),
        ("plan_overrides: [{match: '*.ffn', style: mlp}]", "matches no module"),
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
    (tmp_path / "recipe.yaml").write_text("plan_overrides: [{match: '*.mlp', style: mlp}]")
    for logits, split in ranks(2).run(logits_and_split_weights, tmp_path / "recipe.yaml"):
        assert split == {"gate_proj", "up_proj", "down_proj"}
        assert_close(logits, small_model()(**small_batch("unmasked")).logits)
