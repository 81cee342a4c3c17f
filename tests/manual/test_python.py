import ast
import contextlib
import io

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

import hyper_parallel
from conformance.ranks.pool import RankPool
from tests.manual.pages import blocks, promised_error, run_python
from tests.models import labelled, mesh_of, small_model
from tests.running import ROOT

# Counts of the blocks that this folder's tests run. A new block needs a test.
PYTHON_BLOCKS = {
    **dict.fromkeys(["checkpoints", "codegen", "inventory", "layout-check", "layout-rules"], 1),
    **dict.fromkeys(["recipes", "vision"], 1),
    "README": 2,
    "parallelize": 2,
    "frameworks": 2,
    "trainer": 2,
    "training": 3,
    "generation": 2,
    "layouts": 3,
    "ports": 4,
    "precision": 4,
    "lora": 4,
}


def test_every_block_has_a_test():
    pages = ["README", *(path.stem for path in ROOT.glob("docs/*.md"))]
    assert {page: count for page in pages if (count := len(blocks(page, "python")))} == PYTHON_BLOCKS


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    small_model().save_pretrained(saved := tmp_path_factory.mktemp("qwen3"))
    return str(saved)


@pytest.fixture(scope="module")
def eight_ranks(launcher):
    with contextlib.closing(RankPool(launcher, 8, timeout=120)) as pool:
        yield pool


def readme_loss():
    names = run_python("README")
    return names["loss"].item(), names["ids"]


def test_readme(ranks):
    (loss, ids), _ = ranks(2).run(readme_loss)
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32"
    )
    assert loss == pytest.approx(reference(ids, labels=ids).loss.item(), rel=1e-5)


def split_both_ways(folder):
    names = run_python("parallelize", path_or_id=folder)
    loaded, given = names["model"], run_python("parallelize", 1, **names)["model"]
    assert loaded.lm_head.weight.placements == given.lm_head.weight.placements == (Shard(0),)
    assert loaded.lm_head.weight.to_local().equal(given.lm_head.weight.to_local().bfloat16())


def test_parallelize(ranks, folder):
    ranks(2).run(split_both_ways, folder)


def train_as_the_manual_does(folder):
    names = {"torch": torch, "hyper_parallel": hyper_parallel, "steps": [[labelled("unmasked")]] * 2}
    names = run_python("training", path_or_id=folder, **names)
    loss = names["loss"].item()
    earlier, later = (run_python("training", 1, **names)["loss"].item() for _ in range(2))
    return loss, earlier - later


def test_training_learns_from_a_checkpoint_in_bfloat16(eight_ranks, tmp_path):
    small_model().bfloat16().save_pretrained(tmp_path)
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32").train()
    optimizer, expected = torch.optim.AdamW(reference.parameters(), lr=1e-5), []
    for _ in range(6):
        (loss := reference(**labelled("unmasked")).loss).backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    for in_float32, gain_in_float16 in eight_ranks.run(train_as_the_manual_does, str(tmp_path)):
        assert in_float32 == pytest.approx(expected[1], rel=1e-6)
        assert gain_in_float16 == pytest.approx(expected[3] - expected[5], rel=0.3)


def whole_head_of_a_vision_model(folder):
    model = run_python("vision", hyper_parallel=hyper_parallel, path_or_id=folder)["model"]
    return model.lm_head.weight.full_tensor().detach()


def test_vision(eight_ranks, tmp_path):
    (reference := small_model("qwen2_5_vl")).save_pretrained(tmp_path)
    assert eight_ranks.run(whole_head_of_a_vision_model, str(tmp_path))[0].equal(reference.lm_head.weight)


def resumed_step(folder, cwd):
    with contextlib.chdir(cwd):
        return run_python("checkpoints", path_or_id=folder)["step"]


def test_checkpoints(ranks, folder, tmp_path):
    assert ranks(2).run(resumed_step, folder, tmp_path) == [100, 100]
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert tuned.lm_head.weight.equal(small_model().lm_head.weight)


def test_generation():
    model, tokenizer = small_model(vocab_size=384), transformers.ByT5Tokenizer()
    model.generation_config.update(eos_token_id=tokenizer.eos_token_id, pad_token_id=tokenizer.pad_token_id)
    names = run_python("generation", model=model, tokenizer=tokenizer, prompts=["Hi", "Good morning"])
    assert names["sequences"].equal(model.generate(**names["batch"], max_new_tokens=64))

    ids = torch.arange(10, 18)[None]
    names |= {"hyper_parallel": hyper_parallel, "system_ids": ids[:, :5], "question_ids": ids[:, 5:]}
    expected = model.generate(ids, max_new_tokens=256)
    assert run_python("generation", 1, **names)["sequences"].equal(expected[:, 5:])


def printed_differences():
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        run_python("inventory", hyper_parallel=hyper_parallel, model=small_model(), mesh=mesh_of("tp=2"))
    return printed.getvalue()


def test_inventory(ranks):
    assert "lm_head.weight" in ranks(2).run(printed_differences)[0]


def test_layout():
    rows = run_python("layouts", 1)["rows"]
    assert rows.with_partial("tp", "sum").to_placements() == (Shard(0), Partial("sum"))


def refusal_under_strict_layouts():
    names = {"hyper_parallel": hyper_parallel, "F": F, "Replicate": Replicate}
    for name, shape, placement in [
        ("x", (3, 4), Replicate()),
        ("up", (6, 4), Shard(0)),
        ("down", (4, 6), Shard(1)),
        ("bias", (4,), Replicate()),
    ]:
        names[name] = distribute_tensor(torch.randn(shape), mesh_of("tp=2"), [placement])
    with pytest.raises(ValueError, match="softmax") as caught:
        run_python("layouts", **names)
    return f"{caught.type.__name__}: {caught.value}"


def test_strict_layouts(ranks):
    assert ranks(2).run(refusal_under_strict_layouts) == [promised_error("layouts", 0)] * 2


def refusal_by_validation(cwd):
    names = {"hyper_parallel": hyper_parallel, "model": small_model(), "mesh": mesh_of("tp=2")}
    with contextlib.chdir(cwd), pytest.raises(ValueError, match="validation") as caught:
        run_python("layouts", 2, **names)
    return f"{caught.type.__name__}: {caught.value}"


def test_validation(ranks, tmp_path):
    entry = "{match: '*.1.mlp', style: mlp, inputs: [gate_proj], shared: [up_proj]}"
    (tmp_path / "recipe.yaml").write_text(f"plan_overrides: [{entry}]")
    assert ranks(2).run(refusal_by_validation, tmp_path) == [promised_error("layouts", 2)] * 2


def definitions(source):
    return {ast.dump(node) for node in ast.parse(source).body if hasattr(node, "name")}


@pytest.mark.parametrize("page", ["layout-rules", "layout-check"])
def test_the_own_rule_is_the_one_that_the_oracles_tests_judge(page):
    shown = definitions(blocks(page, "python")[0])
    assert len(shown) == 2
    assert shown <= definitions((ROOT / "fixtures/own_rules.py").read_text())
