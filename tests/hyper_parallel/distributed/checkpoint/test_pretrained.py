import hashlib
import json
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file

from hyper_parallel import from_pretrained, save_pretrained, train_step
from tests.hyper_parallel.distributed.checkpoint.splitting import (
    assert_identical,
    local_state,
    mesh_and_options,
    split,
    whole_model,
)
from tests.models import small_batch

EAGER = {"experts_implementation": "eager"}
SETUPS = [
    ("qwen3", "fsdp=2,tp=2"),
    ("qwen3", "pp=2,tp=2 pp_layers=1+2"),
    ("qwen2_moe", "fsdp=4 ep=2"),
    ("qwen2_moe", "pp=2,fsdp=2"),
    ("qwen2_moe", "cp=2,tp=2 ep=4"),
    ("qwen2_5_vl", "tp=4"),
]


def load(folder, text, **options):
    mesh, own = mesh_and_options(text)
    return from_pretrained(folder, mesh, **own, **options)


def compare_with_a_whole_load(folder, text, options, by_shards=True):
    """Beside transformers' own loading, split afterwards."""
    config = transformers.AutoConfig.from_pretrained(folder, subfolder=options.get("subfolder", ""))
    expected = split(getattr(transformers, config.architectures[0]).from_pretrained(folder, **options), text)
    devices = set()
    hook = torch.nn.modules.module.register_module_parameter_registration_hook(
        lambda module, name, weight: devices.add(weight.device.type)
    )
    model = load(folder, text, **options)
    hook.remove()
    assert (devices == {"meta"}) == by_shards
    assert_identical(local_state(model), local_state(expected))
    assert dict(model.named_parameters()).keys() == dict(expected.named_parameters()).keys()
    assert model.config.to_dict() == expected.config.to_dict()
    assert model.generation_config == expected.generation_config
    assert not any(module.training for module in model.modules() if list(module.parameters()))
    batch = small_batch("unmasked")
    for each in (model, expected):
        train_step(each, {**batch, "labels": batch["input_ids"]})
        torch.optim.SGD(each.parameters(), lr=0.1, foreach=False).step()
    assert_identical(local_state(model), local_state(expected))


@pytest.mark.parametrize(("family", "mesh"), SETUPS)
def test_shards_are_what_transformers_loads_and_train_alike(ranks, tmp_path, family, mesh):
    model = whole_model(family)
    model.generation_config.max_new_tokens = 17
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    ranks(4).run(compare_with_a_whole_load, tmp_path, mesh, {"dtype": "float32", **EAGER})


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


def with_head(factor):
    return lambda weights: weights | {"lm_head.weight": weights["model.embed_tokens.weight"] * factor}


def with_experts_transposed(weights):
    experts = {key: tensor.mT.contiguous() for key, tensor in weights.items() if ".experts." in key}
    assert any(tensor.shape != weights[key].shape for key, tensor in experts.items())
    return weights | experts


def renamed(old, new):
    return lambda weights: {key.replace(old, new): tensor for key, tensor in weights.items()}


@pytest.mark.parametrize(
    ("change", "options", "by_shards"),
    [
        pytest.param(with_head(1), {}, True, id="a tied head stored too"),
        pytest.param(with_head(2), {}, False, id="a tied head that differs"),
        pytest.param(renamed("model.embed_tokens", "lm_head"), {}, True, id="only the head"),
        pytest.param(renamed("model.", ""), {}, True, id="no prefix"),
        pytest.param(renamed("mlp", "ffn"), {"key_mapping": {"ffn": "mlp"}}, True, id="key_mapping"),
        pytest.param(dict, {"dtype": torch.bfloat16, "rms_norm_eps": 0.1}, True, id="options"),
        pytest.param(dict, {"device_map": "cpu"}, False, id="device_map"),
    ],
)
def test_folders_as_others_write_them(ranks, tmp_path, change, options, by_shards):
    whole_model().save_pretrained(tmp_path)
    rewrite(tmp_path, change)
    ranks(2).run(compare_with_a_whole_load, tmp_path, "tp=2", options, by_shards)


def test_fused_experts_in_a_subfolder_with_a_variant(ranks, tmp_path):
    whole_model("qwen2_moe").save_pretrained(tmp_path / "in", save_original_format=False, variant="v")
    ranks(2).run(compare_with_a_whole_load, tmp_path, "tp=2", {"subfolder": "in", "variant": "v", **EAGER})


@pytest.mark.parametrize("mesh", ["fsdp=2,tp=2", "tp=4 ep=2"])
@pytest.mark.parametrize("transposed", [True, False])
def test_experts_stored_either_way_round(ranks, tmp_path, mesh, transposed):
    whole_model("qwen3_vl_moe").save_pretrained(tmp_path, save_original_format=False)
    rewrite(tmp_path, with_experts_transposed if transposed else dict)
    ranks(4).run(compare_with_a_whole_load, tmp_path, mesh, EAGER)


def test_a_bin_file_is_loaded_whole(ranks, tmp_path):
    whole_model().save_pretrained(tmp_path)
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    ranks(2).run(compare_with_a_whole_load, tmp_path, "tp=2", {}, False)


def new_head(folder):
    torch.manual_seed(dist.get_rank())
    return local_state(load(folder, "tp=2", validate=False))["lm_head.weight"], local_state(
        load(folder, "tp=2", validate=True)
    )["model.norm.weight"]


def test_missing_weights_are_drawn_and_validation_runs(ranks, tmp_path):
    (model := whole_model()).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    for head, norm in ranks(2).run(new_head, tmp_path):
        assert 0.01 < head.std() < 0.03
        assert norm.equal(model.model.norm.weight)


def bytes_read_over_share(folder):
    def read_so_far():
        return int(Path("/proc/self/io").read_text().split()[1])

    load(folder, "tp=2")  # for the imports
    before = read_so_far()
    model = load(folder, "tp=2")
    return (read_so_far() - before) / sum(each.to_local().nbytes for each in model.parameters())


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's count of bytes read")
def test_a_rank_reads_only_its_share(ranks, tmp_path):
    whole_model(intermediate_size=4096).save_pretrained(tmp_path)
    assert all(1 <= ratio < 1.1 for ratio in ranks(2).run(bytes_read_over_share, tmp_path))


def fail_to_load(folders, error, words):
    with pytest.raises(error, match=words):
        load(folders[dist.get_rank()], "tp=2")


def test_a_shard_that_one_rank_finds_damaged_raises_on_all(ranks, tmp_path):
    folders = [tmp_path / "good", tmp_path / "bad"]
    for folder in folders:
        whole_model().save_pretrained(folder, max_shard_size="100KB")
    shard = min(folders[1].glob("*.safetensors"))
    for size in (shard.stat().st_size - 1, 20, 0):
        os.truncate(shard, size)
        ranks(2).run(fail_to_load, folders, ValueError, f"{shard.name} is truncated")
    shard.unlink()
    ranks(2).run(fail_to_load, folders, OSError, shard.name)


def save_twice(folder, family, mesh):
    save_pretrained(split(whole_model(family), mesh), folder / "split", max_shard_size="100KB")
    load(folder / "split", mesh).save_pretrained(save_directory=folder / "loaded", max_shard_size="100KB")


@pytest.mark.parametrize(("family", "mesh"), SETUPS)
def test_save_pretrained_writes_the_files_that_transformers_does(ranks, tmp_path, family, mesh):
    ranks(4).run(save_twice, tmp_path, family, mesh)
    (model := whole_model(family)).save_pretrained(tmp_path / "plain", max_shard_size="100KB")
    type(model).from_pretrained(tmp_path / "plain").save_pretrained(
        tmp_path / "again", max_shard_size="100KB"
    )

    def files(name):
        return {path.name: hashlib.sha256(path.read_bytes()).digest() for path in (tmp_path / name).iterdir()}

    assert files("split") == files("plain")
    assert files("loaded") == files("again")
