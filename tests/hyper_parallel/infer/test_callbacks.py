import pytest
import torch

from hyper_parallel.infer.utils import GenerationConfig, apply_logits_processors, should_stop_generation

IDS, LOGITS = torch.ones(2, 3, dtype=torch.long), torch.ones(2, 1)


def stops(*verdicts):
    criteria = [lambda ids, logits, verdict=verdict: verdict for verdict in verdicts]
    return should_stop_generation(IDS, LOGITS, GenerationConfig(stopping_criteria=criteria))


def test_processors_run_in_order():
    config = GenerationConfig(logits_processor=[lambda ids, x: x + ids.shape[1], lambda ids, x: x * 2])
    assert apply_logits_processors(IDS, LOGITS, config).tolist() == [[8], [8]]
    assert apply_logits_processors(IDS, LOGITS, GenerationConfig()) is LOGITS


def test_a_processor_must_return_a_tensor():
    with pytest.raises(ValueError, match=r"logits_processor\[0\].*returned None"):
        apply_logits_processors(IDS, LOGITS, GenerationConfig(logits_processor=[lambda ids, x: None]))


def test_any_criterion_stops_once_all_its_rows_do():
    assert stops() is False
    assert stops(False, True) is True
    assert stops(torch.tensor([True]))
    assert stops(torch.tensor([True, True]))
    assert not stops(torch.tensor([True, False]), torch.tensor([False, True]), torch.tensor(False))


@pytest.mark.parametrize("verdict", [None, "yes", torch.ones(3), torch.ones(0)])
def test_a_bad_verdict(verdict):
    with pytest.raises(ValueError, match=r"stopping_criteria\[1\]"):
        stops(False, verdict)
