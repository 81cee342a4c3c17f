import itertools
import os
import resource
import shutil
import signal
import sys

import pytest
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from transformers import AutoModel, AutoModelForCausalLM

from hyper_parallel import from_pretrained, parallelize, save_pretrained
from tests.hyper_parallel.distributed.checkpoint.splitting import assert_identical, split, whole_model
from tests.models import mesh_of
from tests.running import ROOT

SHARDED = {"max_shard_size": "200KB"}


def files(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def loaded(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options).state_dict()


def older():
    """Its config differs too."""
    model = whole_model(rms_norm_eps=0.5)
    model.load_state_dict({name: tensor * 2 for name, tensor in model.state_dict().items()})
    return model


def export_state_dicts(folder, family, mesh, recipe):
    model = parallelize(whole_model(family), mesh_of(mesh), recipe)
    is_first = dist.get_rank() == 0
    model.save_pretrained(folder / "own", state_dict=model.state_dict(), is_main_process=is_first)
    model.save_pretrained(folder / "doubled", is_first, {k: v * 2 for k, v in model.state_dict().items()})
    whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    save_pretrained(model, folder / "whole", state_dict=whole)
    save_pretrained(
        model, folder / "plain's", state_dict=whole_model(family).state_dict() if is_first else {}
    )
    model.model.save_pretrained(folder / "decoder")


@pytest.mark.parametrize(
    ("family", "mesh", "recipe"),
    [
        ("qwen3", "pp=2", None),
        ("qwen3", "fsdp=2", None),
        ("phi3", "tp=2", None),
        ("qwen3", "tp=2", ROOT / "examples/recipes/fused.yaml"),
    ],
)
def test_a_state_dict_is_collected_from_all_ranks(ranks, tmp_path, family, mesh, recipe):
    ranks(2).run(export_state_dicts, tmp_path, family, mesh, recipe)
    (model := whole_model(family)).save_pretrained(tmp_path / "plain")
    assert files(tmp_path / "own") == files(tmp_path / "plain")
    for name, factor in (("doubled", 2), ("whole", 1), ("plain's", 1)):
        assert_identical(loaded(tmp_path / name), {k: v * factor for k, v in model.state_dict().items()})
    assert_identical(AutoModel.from_pretrained(tmp_path / "decoder").state_dict(), model.model.state_dict())


def export_in_part(folder):
    staged, sharded = split(whole_model(), "pp=2"), split(whole_model(), "tp=2")
    offloaded = StateDictOptions(full_state_dict=True, cpu_offload=True)
    for model, state_dict, words in (
        (staged, get_model_state_dict(staged, options=offloaded), "empty on rank 1, so model.layers.2"),
        (sharded, {} if dist.get_rank() else sharded.state_dict(), "only some shards of model.embed_tokens"),
        (sharded, {k: v.to_local() for k, v in sharded.state_dict().items()}, "not a rank's shards"),
        (sharded, {"step": 1}, "is a int, not a tensor"),
    ):
        with pytest.raises(ValueError, match=words):
            model.save_pretrained(folder, state_dict=state_dict)
    with pytest.raises(ValueError, match="distributed_checkpoint=True"):
        sharded.save_pretrained(folder, distributed_checkpoint=True)
    dist.barrier()
    assert not files(folder)
    staged.save_pretrained(folder, state_dict={k: v for k, v in staged.state_dict().items() if "norm" in k})


def test_a_state_dict_that_lacks_a_stage_or_a_shard_is_refused(ranks, tmp_path):
    ranks(2).run(export_in_part, tmp_path)
    norms = {name: tensor for name, tensor in whole_model().state_dict().items() if "norm" in name}
    assert_identical(load_file(tmp_path / "model.safetensors"), norms)


@pytest.mark.parametrize("variant", [None, "v"])
@pytest.mark.parametrize(("before", "after"), [({}, SHARDED), (SHARDED, {})])
def test_an_export_removes_the_older_weights_and_nothing_else(tmp_path, before, after, variant):
    older().save_pretrained(tmp_path / "used", variant=variant, **before)
    whole_model().save_pretrained(tmp_path / "new", variant=variant, **after)
    others = {"tokenizer.json": b"{}", "model.fp16-00001-of-00002.safetensors": b"", "README.md": b"mine"}
    for name, contents in others.items():
        (tmp_path / "used" / name).write_bytes(contents)
    save_pretrained(whole_model(), tmp_path / "used", variant=variant, **after)
    assert files(tmp_path / "used") == files(tmp_path / "new") | others


def export_with_little_room(folder):
    model, before = split(whole_model(), "tp=2"), resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, before[1]))
    with pytest.raises(Exception, match="too large"):
        model.save_pretrained(folder)
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_failed_export_leaves_the_one_before(ranks, tmp_path):
    older().save_pretrained(tmp_path, **SHARDED)
    before = files(tmp_path)
    ranks(2).run(export_with_little_room, tmp_path)
    assert files(tmp_path) == before


def export_and_copy_each_state(folder, options):
    """A copy before each rename or removal is what a kill there would leave."""
    numbers, is_on = itertools.count(), True

    def copy_the_folder(event, args):
        if is_on and event in ("os.rename", "os.remove") and str(args[0]).startswith(str(folder)):
            shutil.copytree(folder, folder.with_name(f"killed_{next(numbers)}"))

    sys.addaudithook(copy_the_folder)
    save_pretrained(whole_model(), folder, **options)
    is_on = False


@pytest.mark.parametrize(("before", "after"), [({}, SHARDED), (SHARDED, SHARDED), (SHARDED, {})])
def test_an_export_that_is_killed_anywhere_leaves_the_old_model_or_the_new(ranks, tmp_path, before, after):
    older().save_pretrained(tmp_path / "export", **before)
    ranks(1).run(export_and_copy_each_state, tmp_path / "export", after)
    models, seen = {each.config.rms_norm_eps: each for each in (older(), whole_model())}, set()
    for folder in tmp_path.glob("killed_*"):
        found = AutoModelForCausalLM.from_pretrained(folder)
        assert_identical(found.state_dict(), models[found.config.rms_norm_eps].state_dict())
        seen.add(found.config.rms_norm_eps)
    assert seen == models.keys()
    save_pretrained(whole_model(), tmp_path / "killed_2", **after)
    assert files(tmp_path / "killed_2") == files(tmp_path / "export")


def export_and_load_at_home(home):
    before, os.environ["HOME"] = os.environ.get("HOME", ""), str(home)
    try:
        shutil.copy(ROOT / "examples/recipes/fused.yaml", home / f"{dist.get_rank()}.yaml")
        split(whole_model(), "tp=2").save_pretrained("~/export")
        from_pretrained("~/export", mesh_of("tp=2"), f"~/{dist.get_rank()}.yaml")
    finally:
        os.environ["HOME"] = before


def test_a_tilde_is_the_home_folder(ranks, tmp_path):
    ranks(2).run(export_and_load_at_home, tmp_path)
    assert_identical(loaded(tmp_path / "export"), whole_model().state_dict())
