import pytest
from torch import nn

from conformance.families import memory, size
from conformance.families.catalogue import FAMILIES
from conformance.families.memory import require_memory
from conformance.families.size import weights_within
from conformance.families.subject import Family, Subject, as_fields
from conformance.findings import Refusal
from conformance.plan.limits import GIB, Limits


def stack(count=1, width=1):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(count)))


OWN = Family("stack", reference_builder=f"{__name__}:stack")


def subject(family, overrides):
    return Subject(FAMILIES.get(family, OWN), overrides=as_fields(overrides))


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3", {"num_hidden_layers": 10**12}),
        ("qwen3", {"num_hidden_layers": 100}),
        ("qwen2_vl", {"vision_config.depth": 10**12}),
        ("qwen2_vl", {"text_config": {"num_hidden_layers": 10**12}}),
        ("stack", {"count": 1000}),
    ],
)
def test_a_model_of_too_many_modules_is_refused(family, overrides):
    with pytest.raises(Refusal, match="more than 500 modules; --hp-max-modules"):
        weights_within(subject(family, overrides), 500)


def test_the_limit_can_be_raised_and_is_not_about_other_numbers_of_layers():
    assert weights_within(subject("stack", {"count": 1000}), 2000) == 2000
    assert weights_within(subject("qwen3", {"max_window_layers": 10**6}), 500)


def test_a_builder_is_stopped_before_it_fills_the_memory(monkeypatch):
    monkeypatch.setattr(size, "machine_memory", lambda: 10**6)
    with pytest.raises(Refusal, match="the weights alone take more than"):
        weights_within(subject("stack", {"count": 100, "width": 100}), 500)


def test_a_table_that_is_a_buffer_counts_towards_memory():
    fields = {"n_layer": 1, "n_embd": 64, "n_head": 2, "rotary_dim": 16, "n_positions": 10**12}
    with pytest.raises(Refusal, match="this machine has"):
        require_memory(Subject(Family("gptj", as_fields(fields))), 2)


def test_a_step_needs_more_memory_than_a_forward_pass(monkeypatch):
    small = subject("qwen3", {})
    monkeypatch.setattr(memory, "machine_memory", lambda: 20 * 8 * weights_within(small, 500))
    require_memory(small, 2, "forward")
    with pytest.raises(Refusal, match="this machine has"):
        require_memory(small, 2, "step")


def test_the_defaults_follow_the_model_and_the_machine():
    usual, smollm = Limits(), 135 * 10**6
    assert [usual.seconds_for_reference(60, weights) for weights in (10**5, smollm)] == [120, 930]
    assert [usual.memory_for_rank(weights, 64 * GIB) // GIB for weights in (10**5, smollm)] == [4, 20]
    assert [usual.memory_for_rank(smollm, share * GIB) // GIB for share in (8, 1)] == [8, 2]
