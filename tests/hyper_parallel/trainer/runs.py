"""Runs of transformers' and TRL's own trainers in one process, and of ours on ranks, to compare."""

import contextlib
import os
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

import hyper_parallel
from tests.models import mesh_of

ROWS = 4  # of one process's batch
SETTINGS = {
    **{"learning_rate": 3e-3, "adam_epsilon": 1e-4, "weight_decay": 0.1, "max_grad_norm": 0.5},
    **{"gradient_accumulation_steps": 2, "logging_steps": 1, "save_strategy": "no", "num_train_epochs": 2},
    **{"disable_tqdm": True, "dataloader_pin_memory": False},
}
_NOT_COMPARED = ("runtime", "per_second", "preparation_time", "total_flos")


def rows(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    ids = [
        torch.randint(3, 96, (5 + number * 7 % 9,), generator=generator).tolist() for number in range(count)
    ]
    return [{"input_ids": each, "labels": [-100] * (len(each) % 4) + each[len(each) % 4 :]} for each in ids]


def collate(batch):
    def padded(name, value):
        return torch.tensor([row[name] + [value] * (13 - len(row[name])) for row in batch])

    ids, has_classes = padded("input_ids", 1), isinstance(batch[0]["labels"], int)
    labels = torch.tensor([row["labels"] for row in batch]) if has_classes else padded("labels", -100)
    return {"input_ids": ids, "attention_mask": (ids != 1).long(), "labels": labels}


@contextlib.contextmanager
def environment():
    """On a rank, the variables of torchrun. TRL sends no telemetry where CI is set."""
    variables = {"CI": "1"}
    if dist.is_initialized():
        variables |= {"LOCAL_RANK": str(dist.get_rank()), "LOCAL_WORLD_SIZE": str(dist.get_world_size())}
    with patch.dict(os.environ, variables | {"OMP_NUM_THREADS": "1"}):
        yield


def placed(model, mesh, mixed_precision=None):
    """`mesh` may have `ep` and `sp`. None is one plain process."""
    if mesh is None:
        return model
    sizes = dict(entry.split("=") for entry in mesh.split(","))
    options = {"ep": int(sizes.pop("ep", 1)), "sp": bool(sizes.pop("sp", False))}
    options["mixed_precision"] = mixed_precision
    return hyper_parallel.parallelize(model, mesh_of(",".join(map("=".join, sizes.items()))), **options)


def arguments(mesh, folder, kind=transformers.TrainingArguments, **settings):
    each = ROWS // 2 if mesh and ("dp=2" in mesh) else ROWS  # dp or fsdp
    sizes = {"per_device_train_batch_size": each, "per_device_eval_batch_size": each}
    return kind(str(folder), **{"use_cpu": mesh is None, **SETTINGS, **sizes, **settings})


def trainer_class(mesh):
    return hyper_parallel.Trainer if mesh else transformers.Trainer


def history(trainer):
    return [
        {name: value for name, value in entry.items() if not name.endswith(_NOT_COMPARED)}
        for entry in trainer.state.log_history
    ]


def exported(trainer, folder):
    trainer.save_model(str(folder))
    (file,) = Path(folder).glob("*.safetensors")
    return {name: each.numpy() for name, each in load_file(file).items()}


def assert_same(found, expected, tolerance=2e-5, path=""):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), path
        for name in expected:
            assert_same(found[name], expected[name], tolerance, f"{path}/{name}")
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected), path
        for number, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, tolerance, f"{path}/{number}")
    elif isinstance(expected, np.ndarray):
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance, err_msg=path)
    else:
        assert found == pytest.approx(expected, rel=tolerance), f"{path}: {found}, not {expected}"


def in_environment(scenario, *args):
    with environment():
        return scenario(*args)


class Comparison:
    """Runs `scenario(mesh, folder, *args)` once in this process, and on each mesh that is asked for."""

    def __init__(self, ranks, folders):
        self._ranks, self._folders, self._expected = ranks, folders, {}

    def expected(self, scenario, *args):
        if (scenario, args) not in self._expected:
            self._expected[scenario, args] = in_environment(
                scenario, None, self._folders.mktemp("one"), *args
            )
        return self._expected[scenario, args]

    def __call__(self, scenario, mesh, *args, tolerance=2e-5):
        size = 2 ** sum(not entry.startswith(("ep", "sp")) for entry in mesh.split(","))
        for found in self._ranks(size).run(
            in_environment, scenario, mesh, self._folders.mktemp("mesh"), *args
        ):
            assert_same(found, self.expected(scenario, *args), tolerance)
