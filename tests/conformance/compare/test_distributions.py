import pytest
import torch
import transformers

from conformance.compare.bounds import Expected
from conformance.compare.distributions import Filters, distribution_problem

FILTERS, PROMPT = Filters(0.6, 8, 0.7, 1.7), torch.tensor([[3, 4]])


def problem(logits, rounded, dtype, seed, **changes):
    settings = vars(FILTERS) | changes
    scores = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(settings["repetition_penalty"]),
            transformers.TemperatureLogitsWarper(settings["temperature"]),
            transformers.TopKLogitsWarper(settings["top_k"]),
            transformers.TopPLogitsWarper(settings["top_p"]),
        ]
    )(PROMPT, rounded.float()[None])[0]
    drawn = torch.multinomial(scores.softmax(0), 256, True, generator=torch.Generator().manual_seed(seed))
    expected = Expected(logits, dtype)
    expected.add_probe(rounded)
    return distribution_problem(expected, PROMPT, FILTERS, drawn, scores)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_transformers_own_sampling_passes_with_ties_and_rounding(dtype):
    for seed in range(200):
        logits = torch.randn(96, generator=torch.Generator().manual_seed(seed)).double() * (1 + seed % 5)
        logits = logits.round() if seed % 3 == 0 else logits
        assert problem(logits, logits.to(dtype), dtype, seed) is None, seed


@pytest.mark.parametrize(
    "change", [{"top_p": 0.95}, {"top_k": 2}, {"temperature": 0.61}, {"repetition_penalty": 1.0}]
)
def test_each_setting_counts(change):
    logits = -torch.arange(96).sub(3).abs().double() / 7 + torch.arange(96) / 100 + 2
    assert "probability" in problem(logits, logits, torch.float64, 0, **change)
