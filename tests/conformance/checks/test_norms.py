import pytest
import torch

from conformance.checks.precision.norms import MOST_SHARED, shared_error


def normalised(hidden, weight, dtype):
    hidden = hidden.to(dtype)
    return hidden * hidden.square().mean(-1, keepdim=True).rsqrt() * weight.to(dtype)


@pytest.mark.parametrize("seed", range(20))
def test_only_statistics_in_bfloat16_give_rows_a_common_error(seed):
    generator = torch.Generator().manual_seed(seed)
    hidden, weight = (torch.randn(shape, generator=generator).bfloat16() for shape in ((39, 64), 64))
    exact, wide = normalised(hidden, weight, torch.float64), normalised(hidden, weight, torch.float32)
    rounded_twice = normalised(hidden, torch.ones(64), torch.float32).bfloat16() * weight
    assert all(shared_error(each, exact) < MOST_SHARED for each in (wide, wide.bfloat16(), rounded_twice))
    assert shared_error(normalised(hidden, weight, torch.bfloat16), exact) > MOST_SHARED
