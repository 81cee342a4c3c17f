"""peft picks its wrapper, and the head that it trains, by the task."""

import copy

import pytest
import torch
import transformers

from tests.hyper_parallel.distributed.adapters.comparing import ROWS, adapted, close, same_gradients, split
from tests.models import small_model

LOSS_INPUTS = {
    "TOKEN_CLS": ("TokenClassification", {"labels": ROWS % 2}),
    "QUESTION_ANS": (
        "QuestionAnswering",
        {"start_positions": ROWS[:, 0] % 5, "end_positions": ROWS[:, 1] % 5},
    ),
}


def a_late_head_is_trained(mesh):
    for task, (head, labels) in LOSS_INPUTS.items():
        torch.manual_seed(0)
        plain = getattr(transformers, f"AutoModelFor{head}").from_config(small_model().config).eval()
        model = adapted(split(copy.deepcopy(plain), mesh), task_type=task).eval()
        reference = adapted(plain, task_type=task).eval()
        found, expected = (each(input_ids=ROWS, **labels).loss for each in (model, reference))
        close(found, expected)
        found.backward()
        expected.backward()
        same_gradients(model, reference)


@pytest.mark.parametrize("mesh", ["tp=2", "fsdp=2", "pp=2"])
def test_a_late_head_is_trained(ranks, mesh):
    ranks(2).run(a_late_head_is_trained, mesh)


def export_without_a_task(folder):
    adapted(split(small_model(), "fsdp=2")).save_pretrained(folder)


def test_an_adapter_names_the_models_own_class(ranks, tmp_path):
    import peft

    ranks(2).run(export_without_a_task, tmp_path)
    kind = type(small_model())
    expected = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    assert peft.PeftConfig.from_pretrained(tmp_path).auto_mapping == expected
