import math

import pytest
import torch

from conformance.compare.bounds import Expected
from conformance.compare.verdicts import compare_output
from conformance.findings import Failure

VALUE = torch.tensor([1.0, -2.0, 0.5], dtype=torch.float64)


def compare(found, noise=0.0):
    compare_output("logits", {0: VALUE, 1: found}, Expected(VALUE, torch.float64, noise), "a test")


@pytest.mark.parametrize(
    "found", [VALUE * (1 + 5e-4), torch.tensor([1.0, math.nan, 0.5]), VALUE * math.inf, VALUE[:2], None]
)
def test_a_wrong_tensor_fails_on_its_rank(found):
    with pytest.raises(Failure) as caught:
        compare(found)
    assert caught.value.finding.ranks == (1,)


def test_the_bound_follows_the_references_own_noise():
    compare(VALUE + 1e-4, noise=1e-4)
    with pytest.raises(Failure):
        compare(VALUE + 1e-4, noise=1e-6)
