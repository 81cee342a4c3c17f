import pytest
import torch

from conformance.compare.agreement import Fit, agreement
from conformance.compare.bounds import Expected

WHOLE = torch.arange(2 * 8 * 6.0).double().sin().view(2, 8, 6)
DEFINED = (torch.arange(8) > 0)[None, :, None].expand_as(WHOLE)
ZIGZAG = [[0, 1, 6, 7], [2, 3, 4, 5]]


@pytest.mark.parametrize(
    ("parts", "fit"),
    [
        ([WHOLE, WHOLE.flatten(0, 1)], Fit.AGREES),
        ([WHOLE, WHOLE.masked_fill(~DEFINED, torch.nan)], Fit.AGREES),
        ([WHOLE[..., :4], WHOLE[..., 4:]], Fit.AGREES),
        ([WHOLE[:, rows] for rows in ZIGZAG], Fit.AGREES),
        ([half for rows in ZIGZAG for half in WHOLE[:, rows].chunk(2, -1)], Fit.AGREES),
        ([WHOLE.cos(), WHOLE - WHOLE.cos()], Fit.PARTIAL),
        ([WHOLE / 2, WHOLE / 2], Fit.WRONG),
        ([WHOLE, WHOLE.flip(1)], Fit.WRONG),
        ([WHOLE[..., :3], WHOLE[..., :3]], Fit.WRONG),
        ([WHOLE[0, 0], WHOLE[0, 1]], Fit.UNKNOWN),
    ],
)
def test_wholes_slices_and_parts_are_told_apart(parts, fit):
    teamings = [[list(range(len(parts)))]]
    assert agreement(dict(enumerate(parts)), Expected(WHOLE, torch.float64), DEFINED, teamings).fit is fit
