import gc
import weakref
from pkgutil import resolve_name
from unittest.mock import patch

import pytest
import torch.distributed as dist

from hyper_parallel import build_mesh, parallelize, splitting
from hyper_parallel.distributed.common.plan import Step
from tests.models import small_model


class Refuses(Step):
    def check(self, plan):
        raise NotImplementedError("the last step refuses")


def structure_of(model):
    return [
        (module, type(module), {name: repr(value) for name, value in vars(module).items()})
        for module in model.modules()
    ], [(id(weight), dict(vars(weight))) for weight in model.parameters()]


def refused_by_the_last_step(family, mesh, options):
    model = small_model(family)
    next(model.parameters()).data += dist.get_rank()
    before = structure_of(model)
    with (
        patch.object(splitting, "STEPS", (*splitting.STEPS, Refuses)),
        pytest.raises(NotImplementedError, match="the last step refuses"),
    ):
        parallelize(model, build_mesh(mesh), **options)
    assert structure_of(model) == before


@pytest.mark.parametrize(
    ("family", "mesh", "options"),
    [
        ("qwen3_moe", "tp=2", {"sp": True}),
        ("qwen3_moe", "fsdp=2", {"ep": 2}),
        ("qwen3_moe", "pp=2", {}),
        ("qwen3_vl", "cp=2", {}),
    ],
)
def test_no_step_changes_the_model_before_all_have_checked_it(ranks, family, mesh, options):
    ranks(2).run(refused_by_the_last_step, family, mesh, options)


def frees_the_other_stage():
    model = small_model()
    other = weakref.ref(model.model.embed_tokens if dist.get_rank() else model.lm_head)
    gc.disable()
    try:
        parallelize(model, build_mesh("pp=2"))
        return other() is None
    finally:
        gc.enable()


def test_another_stages_weights_are_freed_at_once(ranks):
    assert all(ranks(2).run(frees_the_other_stage))


@pytest.mark.parametrize(
    "path",
    [
        "encoder_parallel.contracts.EncoderParallelAdapterSpec",
        "encoder_parallel.whole_batches.WholeBatchAdapter",
        "expert_parallel.archetypes.moe_archetypes",
        "expert_parallel.blocks.split_routed",
        "pipeline_parallel.stage.Elsewhere",
        "weights.reordered_rows.tensor._unpickle",
    ],
)
def test_documented_and_stored_paths_stay(path):
    found = resolve_name(f"hyper_parallel.distributed.{path}")
    assert f"{found.__module__}.{found.__name__}" == f"hyper_parallel.distributed.{path}"
