import codecs
import hashlib
import json
import re
import shutil
from pathlib import Path

import pytest

from hyper_parallel.tools.model_integration.structure_inventory import inspect_local_model_assets

SAMPLES = Path(__file__).parents[4] / "fixtures/model_folders"
KEYS = ["lm_head.weight", "model.embed_tokens.weight", "model.norm.weight"]
INDEX = "model.safetensors.index.json"
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
EVERY_SAMPLE = pytest.mark.parametrize("name", ["single_file", "sharded", "lfs_shards", "lfs_index"])


@pytest.fixture
def sample(tmp_path):
    return lambda name: shutil.copytree(SAMPLES / name, tmp_path / name)


def checkpoint_of(folder):
    return inspect_local_model_assets(folder)["checkpoint"]


def contents_of(folder):
    return {**inspect_local_model_assets(folder), "path": None}


def test_a_tiny_real_file_is_read_from_its_header():
    assets = inspect_local_model_assets(str(SAMPLES / "single_file"))
    assert assets["path"] == str((SAMPLES / "single_file").resolve())
    assert assets["config"]["model_type"] == "llama"
    assert assets["files"] == ["config.json", "model.safetensors"]
    assert assets["checkpoint"] == {
        "keys": KEYS,
        "weight_map": dict.fromkeys(KEYS, "model.safetensors"),
        "metadata": {},
        "lfs_pointers": {},
        "weights_available": True,
    }


def test_shards_are_read_from_their_index():
    checkpoint = checkpoint_of(SAMPLES / "sharded")
    assert checkpoint["weight_map"] == dict(zip(KEYS, [SECOND, FIRST, FIRST], strict=True))
    assert checkpoint["metadata"] == {INDEX: {"total_size": 72}}
    assert checkpoint["weights_available"]


def test_pointers_are_no_weights():
    checkpoint, payload = checkpoint_of(SAMPLES / "lfs_shards"), (SAMPLES / "sharded" / FIRST).read_bytes()
    assert (checkpoint["keys"], checkpoint["weights_available"]) == (KEYS, False)
    assert checkpoint["lfs_pointers"][FIRST] == {
        "oid": f"sha256:{hashlib.sha256(payload).hexdigest()}",
        "payload_size": len(payload),
        "payload_available": False,
    }


def test_a_fetched_payload_is_reported(sample):
    folder, payload = sample("lfs_shards"), (SAMPLES / "sharded" / FIRST).read_bytes()
    digest = hashlib.sha256(payload).hexdigest()
    store = folder / ".git/lfs/objects" / digest[:2] / digest[2:4]
    store.mkdir(parents=True)
    (store / digest).write_bytes(payload)
    pointers = checkpoint_of(folder)["lfs_pointers"]
    assert [pointers[name]["payload_available"] for name in (FIRST, SECOND)] == [True, False]


def test_the_index_may_be_a_pointer(sample):
    folder = sample("lfs_index")
    checkpoint = checkpoint_of(folder)
    assert (checkpoint["keys"], checkpoint["weights_available"]) == ([], False)
    assert INDEX in checkpoint["lfs_pointers"]
    shutil.copy(SAMPLES / "sharded" / SECOND, folder)
    assert checkpoint_of(folder)["keys"] == ["lm_head.weight"]


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize("damage", ["missing", "dangling", "cut short", "empty"])
def test_every_shard_must_be_really_there(sample, damage, has_index):
    folder = sample("sharded")
    if not has_index:
        (folder / INDEX).unlink()
    assert checkpoint_of(folder)["weights_available"]
    shard = folder / SECOND
    whole = shard.read_bytes()
    shard.unlink()
    if damage == "dangling":
        shard.symlink_to(folder / "gone")
    elif damage != "missing":
        shard.write_bytes(whole[:-4] if damage == "cut short" else b"")
    assert not checkpoint_of(folder)["weights_available"]


def test_pickled_weights_count_but_are_never_opened(tmp_path):
    (tmp_path / "training_args.bin").write_bytes(b"PK")
    assert inspect_local_model_assets(tmp_path)["config"] == {}
    assert not checkpoint_of(tmp_path)["weights_available"]
    (tmp_path / "pytorch_model.bin").write_bytes(b"PK")
    assert checkpoint_of(tmp_path)["weights_available"]


def test_files_of_another_format_or_system_do_not_count(sample):
    folder = sample("sharded")
    other_format = {"weight_map": dict.fromkeys(KEYS, "pytorch_model-00001-of-00001.bin")}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(other_format))
    (folder / f"._{INDEX}").write_bytes(b"\x00\x05\x16\x07")
    assert checkpoint_of(folder)["weights_available"]


@EVERY_SAMPLE
def test_files_saved_on_windows_read_like_clean_ones(sample, name):
    folder = sample(name)
    for path in folder.iterdir():
        if (content := path.read_bytes()).startswith((b"{", b"version")):
            path.write_bytes(codecs.BOM_UTF8 + content.replace(b"\n", b"\r\n"))
    assert contents_of(folder) == contents_of(SAMPLES / name)


@EVERY_SAMPLE
def test_a_hub_cache_snapshot_reads_like_a_plain_folder(tmp_path, name):
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    for number, path in enumerate((SAMPLES / name).iterdir()):
        shutil.copy(path, tmp_path / "blobs" / str(number))
        (tmp_path / "snapshot" / path.name).symlink_to(f"../blobs/{number}")
    assert contents_of(tmp_path / "snapshot") == contents_of(SAMPLES / name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.json", "{"),
        ("config.json", "[]"),
        (INDEX, ""),
        (INDEX, "{}"),
        (INDEX, '{"weight_map": {"a": 1}}'),
        (INDEX, '{"weight_map": {"a": "../a.safetensors"}}'),
        (INDEX, '{"weight_map": {}, "metadata": 3}'),
        (FIRST, "version https://git-lfs.github.com/spec/v1\nsize 3\n"),
        (FIRST, f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize many\n"),
    ],
)
def test_a_broken_file_is_named(sample, name, text):
    path = sample("sharded") / name
    path.write_text(text)
    with pytest.raises(ValueError, match=re.escape(str(path))):
        inspect_local_model_assets(path.parent)


@pytest.mark.parametrize("path", [SAMPLES / "absent", SAMPLES / "sharded/config.json", "", None])
def test_no_folder(path):
    with pytest.raises(ValueError, match=re.escape(f"path={str(path)!r}")):
        inspect_local_model_assets(path)
