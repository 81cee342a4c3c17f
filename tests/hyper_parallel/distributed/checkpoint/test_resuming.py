import json
import os
import resource
import shutil
import signal
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

from conformance.findings import Failure
from hyper_parallel import load_checkpoint, save_checkpoint, save_pretrained, train_step
from hyper_parallel.distributed.checkpoint import barrier
from hyper_parallel.distributed.checkpoint.folders import sole_writer
from hyper_parallel.distributed.weights.boxes import part_of
from tests.hyper_parallel.distributed.checkpoint.splitting import (
    assert_identical,
    local_state,
    split,
    whole_model,
)
from tests.models import small_batch, small_model
from tests.running import ROOT

MANIFEST = "hyper_parallel_checkpoint.json"
FORMAT_1 = ROOT / "fixtures/checkpoints/format_1"
OTHER_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 7.0}}
TINY = {"vocab_size": 5, "hidden_size": 4, "intermediate_size": 3, "num_hidden_layers": 1, "head_dim": 2}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2, "tie_word_embeddings": True}


def training(model, kind):
    """Two groups, a frozen weight inside the optimizer and some outside it, and a schedule."""
    for name, weight in model.named_parameters():
        weight.requires_grad_("o_proj" not in name and "input_layernorm" not in name)
    matrices = [each for each in model.parameters() if each.ndim > 1]
    others = [each for each in model.parameters() if each.ndim == 1 and each.requires_grad]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "lr": 0.02, "weight_decay": 0}]
    options = {"momentum": 0.9} if kind == "SGD" else {"eps": 1e-3}
    optimizer = getattr(torch.optim, kind)(groups, lr=0.01, foreach=False, **options)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)


def step(model, optimizer, scheduler, *, plain=False):
    batch = small_batch("unmasked")
    batch = {**batch, "labels": batch["input_ids"]}
    model(**batch).loss.backward() if plain else train_step(model, batch)
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()


def hop_from_mesh_to_mesh(folder, family, kind, meshes):
    reference = training(whole_model(family), kind)
    for number, mesh in enumerate(meshes):
        model, optimizer, scheduler = training(split(whole_model(family), mesh), kind)
        if number:
            extra = load_checkpoint(folder, model, optimizer)
            assert extra["step"] == number
            scheduler.load_state_dict(extra["scheduler"])
        step(model, optimizer, scheduler)
        step(*reference, plain=True)
        for name, weight in model.named_parameters():
            part = part_of(weight)
            expected = part.box.of(reference[0].get_parameter(name))
            torch.testing.assert_close(part.values.flatten(), expected.flatten(), rtol=1e-5, atol=1e-6)
        save_checkpoint(
            folder, model, optimizer, extra={"step": number + 1, "scheduler": scheduler.state_dict()}
        )


@pytest.mark.parametrize(
    ("family", "kind", "meshes"),
    [
        ("qwen3", "AdamW", ["fsdp=2,tp=2", "pp=2,tp=2", "pp=2,fsdp=2 pp_layers=1+2", "dp=2,cp=2", "tp=4"]),
        ("qwen2_moe", "SGD", ["fsdp=4 ep=4", "fsdp=2,tp=2 ep=2", "pp=2,tp=2", "fsdp=4", "fsdp=4 ep=2"]),
    ],
)
def test_a_run_that_resumes_on_another_mesh_at_each_step_follows_the_plain_one(
    ranks, tmp_path, family, kind, meshes
):
    ranks(4).run(hop_from_mesh_to_mesh, tmp_path, family, kind, meshes)
    assert len(list(tmp_path.iterdir())) == 2


def test_plain_stages_resume_too(ranks, tmp_path):
    ranks(2).run(hop_from_mesh_to_mesh, tmp_path, "qwen3", "AdamW", ["pp=2", "pp=2 pp_layers=1+2", "tp=2"])


def trained(mesh="tp=2", kind="AdamW", **fields):
    model, optimizer, scheduler = training(split(whole_model(**fields), mesh), kind)
    step(model, optimizer, scheduler)
    return model, optimizer


def save(folder, extra=None):
    save_checkpoint(folder, *trained(), extra=extra)


def load(folder):
    model, optimizer, _ = training(split(whole_model(), "tp=2"), "AdamW")
    extra = load_checkpoint(folder, model, optimizer)
    assert_identical(local_state(model), local_state(trained()[0]))
    return extra


def save_with_little_room(folder, dies):
    """The last rank's file stops at 100 kB: the system ends the process there, or the write fails."""
    model, optimizer = trained(kind="SGD")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank() == 1:
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if dies else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, before[1]))
    with pytest.raises(OSError, match="on rank 1"):
        save_checkpoint(folder, model, optimizer, extra="lost")
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_failed_and_killed_saves_leave_the_last_checkpoint_and_other_files(ranks, tmp_path):
    ranks(2).run(save, tmp_path, "first")
    (first,) = tmp_path.glob("hyper_parallel_save_*")
    (tmp_path / "hyper_parallel_save_mine").mkdir()
    strangers = [
        tmp_path / "__0_0.distcp",
        first / "notes.txt",
        tmp_path / "hyper_parallel_save_mine/.metadata",
    ]
    for path in strangers:
        path.write_text("mine")
    ranks(2).run(save_with_little_room, tmp_path, False)
    with pytest.raises(Failure, match="SIGXFSZ"):
        ranks(2).run(save_with_little_room, tmp_path, True)
    assert ranks(2).run(load, tmp_path) == ["first"] * 2
    ranks(2).run(save, tmp_path, "second")
    assert ranks(2).run(load, tmp_path) == ["second"] * 2
    assert [path.read_text() for path in strangers] == ["mine"] * 3
    assert len(list(tmp_path.glob("*/*.distcp"))) == 2


@pytest.fixture(scope="module")
def saved(ranks, tmp_path_factory):
    ranks(2).run(save, folder := tmp_path_factory.mktemp("saved"))
    return folder


def refuse(folder, words, kind="AdamW", fields=None):
    model, optimizer, _ = training(split(whole_model(**fields or {}), "pp=2"), kind)
    before = local_state(model)
    with pytest.raises(ValueError, match=words):
        load_checkpoint(folder, model, optimizer)
    assert_identical(local_state(model), before)
    assert not optimizer.state
    assert optimizer.param_groups[0]["lr"] == 0.01


def flip_a_bit(path):
    contents = bytearray(path.read_bytes())
    contents[len(contents) // 2] ^= 1
    path.write_bytes(contents)


def from_the_future(path):
    path.write_text(json.dumps({"format": 2}))


@pytest.mark.parametrize(
    ("file", "damage", "words"),
    [
        ("*/__1_0.distcp", os.unlink, "__1_0.distcp is missing"),
        ("*/__1_0.distcp", lambda path: os.truncate(path, 1000), "__1_0.distcp has 1000 bytes"),
        ("*/__0_0.distcp", flip_a_bit, "__0_0.distcp is not what was saved"),
        ("*/.metadata", os.unlink, "metadata is missing"),
        (MANIFEST, os.unlink, "no finished checkpoint"),
        (MANIFEST, lambda path: os.truncate(path, 30), "damaged"),
        (MANIFEST, from_the_future, "format 2, .* up to 1"),
    ],
)
def test_damage_raises_on_every_rank_and_changes_nothing(ranks, saved, tmp_path, file, damage, words):
    folder = shutil.copytree(saved, tmp_path / "copy")
    damage(next(folder.glob(file)))
    ranks(2).run(refuse, folder, words)


@pytest.mark.parametrize(
    ("kind", "fields", "words"),
    [
        ("AdamW", {"vocab_size": 98}, r"embed_tokens.weight is \(97, 64\) there and \(98, 64\) here"),
        ("AdamW", {"num_hidden_layers": 2}, "layers.2.* absent here"),
        ("AdamW", {"tie_word_embeddings": False}, "lm_head.weight is absent there"),
        ("AdamW", {"rms_norm_eps": 0.5}, r"config.rms_norm_eps is 1e-06 there and 0.5 here"),
        ("AdamW", OTHER_ROPE, r"rope_theta is .* there and 7.0 here; .* allow=\['rope_theta'\]"),
        ("SGD", {}, "state of AdamW, but optimizer=SGD"),
    ],
)
def test_another_model_or_optimizer_is_refused(ranks, saved, kind, fields, words):
    ranks(2).run(refuse, saved, words, kind, fields)


def make_bad_calls(saved, folder):
    model, optimizer = trained()
    with pytest.raises(ValueError, match="the folder comes before the model"):
        save_checkpoint(model, folder)
    with pytest.raises(ValueError, match="extra holds"):
        save_checkpoint(folder, model, extra={"optimizer": optimizer})
    with pytest.raises(ValueError, match="make it after parallelize"):
        save_checkpoint(folder, model, torch.optim.SGD(whole_model().parameters()))
    with pytest.raises(ValueError, match="on rank 1 is not the first rank's folder"):
        save_checkpoint(folder / str(dist.get_rank()), model)
    with pytest.raises(OSError, match="Not a directory"):
        save_checkpoint("/dev/null/checkpoint", model)
    with pytest.raises(ValueError, match="now one group"):
        load_checkpoint(saved, model, torch.optim.AdamW(model.parameters()))
    save_checkpoint(folder, model)
    with pytest.raises(ValueError, match="saved without an optimizer"):
        load_checkpoint(folder, model, optimizer)
    with pytest.raises(ValueError, match="same checkpoint on all ranks"):
        load_checkpoint([saved, folder][dist.get_rank()], model)


def test_bad_calls_raise_on_every_rank(ranks, saved, tmp_path):
    ranks(2).run(make_bad_calls, saved, tmp_path)


def test_a_later_format_is_not_overwritten(tmp_path):
    from_the_future(tmp_path / MANIFEST)
    with pytest.raises(ValueError, match="format 2"):
        save_checkpoint(tmp_path, whole_model())


def write_format_1(folder):
    """How the fixture was made, on two ranks. Each weight counts up, and each gradient is its weight."""
    model = small_model(**TINY)
    for weight in model.parameters():
        weight.data = torch.arange(weight.numel(), dtype=torch.float32).view(weight.shape)
    optimizer = torch.optim.AdamW(split(model, "tp=2").parameters(), lr=0.0, betas=(0.5, 0.75))
    for weight in model.parameters():
        weight.grad = weight.detach().clone()
    optimizer.step()
    save_checkpoint(folder, model, optimizer, extra={"step": 1})


@pytest.mark.filterwarnings("ignore:the checkpoint's weights are widened")
def test_format_1_opens_in_a_plain_model_with_no_process_group(ranks, tmp_path):
    ranks(2).run(write_format_1, tmp_path)
    for folder in (FORMAT_1, tmp_path):
        model = small_model(**TINY)
        optimizer = torch.optim.AdamW(model.parameters())
        assert load_checkpoint(folder, model, optimizer) == {"step": 1}
        assert optimizer.param_groups[0]["betas"] == (0.5, 0.75)
        for weight in model.parameters():
            state = optimizer.state[weight]
            assert weight.flatten().tolist() == list(range(weight.numel()))
            assert_identical([state["exp_avg"], state["exp_avg_sq"]], [weight / 2, weight**2 / 4])
            assert state["step"] == 1


def refuse_factored_state(folder):
    model = split(whole_model(), "tp=2")
    optimizer = torch.optim.SGD(model.parameters())
    weight = model.lm_head.weight
    optimizer.state[weight]["row_var"] = torch.zeros(len(weight), 1)
    with pytest.raises(NotImplementedError, match=r"row_var of model\.embed_tokens\.weight"):
        save_checkpoint(folder, model, optimizer)


def test_factored_optimizer_state_is_refused(ranks, tmp_path):
    ranks(2).run(refuse_factored_state, tmp_path)


def test_another_dtype_or_setting_loads_only_where_it_is_allowed(saved):
    with pytest.raises(
        ValueError, match=r"embed_tokens.weight is torch.float\d+ there and torch.bfloat16 here"
    ):
        load_checkpoint(FORMAT_1, small_model(**TINY).bfloat16())
    with pytest.warns(UserWarning, match="widened: .* is torch.float32 there and torch.float64 here"):
        load_checkpoint(FORMAT_1, small_model(**TINY))
    model = whole_model(**OTHER_ROPE, use_cache=False).bfloat16()
    with pytest.raises(ValueError, match=r"allow=\['dtype'\]"):
        load_checkpoint(saved, model, allow=["rope_parameters"])
    with pytest.raises(ValueError, match="allow='dtype' is no list"):
        load_checkpoint(saved, model, allow="dtype")
    load_checkpoint(saved, model, allow=["rope_theta", "dtype"])
    load_checkpoint(saved, expected := whole_model())
    assert_identical(model.state_dict(), expected.bfloat16().state_dict())


def load_into_other_groups(folder):
    def in_two_groups(model, is_second):
        members = [[each for name, each in model.named_parameters() if is_second(name) == n] for n in (0, 1)]
        return torch.optim.SGD([{"params": members[0]}, {"params": members[1], "lr": 0.5}], lr=0.1)

    model = split(whole_model(), "tp=2")
    save_checkpoint(folder / "one", model, torch.optim.SGD(model.parameters(), lr=0.3))
    staged = split(whole_model(), "pp=2")
    for each, is_second in ((model, lambda name: "norm" in name), (staged, lambda _: dist.get_rank())):
        optimizer = in_two_groups(each, is_second)
        with pytest.raises(ValueError, match="in one group, and this one has them in two"):
            load_checkpoint(folder / "one", each, optimizer)
        assert [group["lr"] for group in optimizer.param_groups] == [0.1, 0.5]

    model.model.norm.requires_grad_(False)
    trained = [each for each in model.parameters() if each.requires_grad]
    groups = [{"params": trained[:1]}, {"params": trained[1:]}]
    save_checkpoint(folder / "two", model, torch.optim.SGD(groups, lr=0.3))
    optimizer = in_two_groups(model, lambda name: name == "model.norm.weight")
    load_checkpoint(folder / "two", model, optimizer)
    assert [group["lr"] for group in optimizer.param_groups] == [0.3, 0.5]


def test_a_group_gets_only_the_options_that_were_saved_for_it(ranks, tmp_path):
    ranks(2).run(load_into_other_groups, tmp_path)


def save_averaged_weights(folder):
    for mesh, words in (
        ("fsdp=2", "is a DTensor"),
        ("tp=2", "is a DTensor"),
        ("pp=2", "of rank 1 would be lost"),
    ):
        model = split(whole_model(), mesh)
        averaged = {name: weight.detach().clone() for name, weight in model.named_parameters()}
        with pytest.raises(ValueError, match=rf"extra\['ema'\]\['model.*'\] {words}"):
            save_checkpoint(folder, model, extra={"ema": averaged})
        assert not list(folder.iterdir())
    model = split(whole_model(), "tp=2")
    save_checkpoint(folder, model, extra=[model.model.norm.weight])
    assert_identical(load_checkpoint(folder, model), [whole_model().model.norm.weight.detach()])


def test_extra_refuses_what_only_the_ranks_together_hold(ranks, tmp_path):
    ranks(2).run(save_averaged_weights, tmp_path)


def test_numpy_numbers_are_saved_as_numbers_and_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    model = whole_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=np.float64(0.25), betas=tuple(np.array([0.5, 0.75])))
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, np.array([2, 4]))
    save_checkpoint("~/run", model, optimizer, extra=scheduler.state_dict())
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    extra = load_checkpoint("~/run", model, other := torch.optim.AdamW(model.parameters()))
    assert other.state_dict() == optimizer.state_dict()
    assert extra == scheduler.state_dict()
    assert type(extra["milestones"]) is type(scheduler.milestones)


def call_on_the_first_rank_alone(folder):
    model, before = split(whole_model(), "tp=2"), vars(barrier).copy()
    vars(barrier).update(NOTICE_AFTER=0.05, LIMIT_FOR_THE_FIRST_ALONE=0.2)
    try:
        for call in (save_checkpoint, load_checkpoint, lambda folder, model: model.save_pretrained(folder)):
            if dist.get_rank() == 0:
                with pytest.raises(RuntimeError, match=r"every rank has to call .* only 1 of 2 have"):
                    call(folder, model)
            dist.barrier()
        assert not list(folder.iterdir())
        vars(barrier)["LIMIT_FOR_THE_FIRST_ALONE"] = 0.2 if dist.get_rank() else 30
        time.sleep(0 if dist.get_rank() else 0.4)
        save_checkpoint(folder, model)
    finally:
        vars(barrier).update(before)


def test_the_first_rank_alone_is_told_and_a_slow_first_rank_is_waited_for(ranks, tmp_path):
    ranks(2).run(call_on_the_first_rank_alone, tmp_path)


def test_a_folder_that_another_job_is_saving_in_is_refused(tmp_path):
    with sole_writer(tmp_path):
        with pytest.raises(ValueError, match="another job is saving"):
            save_checkpoint(tmp_path, whole_model())
        with pytest.raises(ValueError, match="another job is saving"):
            save_pretrained(whole_model(), tmp_path)
