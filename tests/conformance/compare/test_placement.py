import pytest
import torch
import torch.nn.functional as F

from conformance.compare.placement import placements

WHOLE = torch.randn(3, 13, 16, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
ZIGZAG = torch.tensor([0, 1, 2, 10, 11, 12]), torch.arange(3, 10)


@pytest.mark.parametrize(
    "pieces",
    [
        [WHOLE, WHOLE.flatten(0, 1)],
        WHOLE.chunk(3, -1),
        F.pad(WHOLE, (0, 0, 0, 3)).chunk(2, 1),
        [part for rows in ZIGZAG for part in WHOLE[:, rows].chunk(2, -1)],
    ],
    ids=["whole", "uneven", "padded", "two axes"],
)
def test_each_element_is_found(pieces):
    found = placements({rank: piece.float() for rank, piece in enumerate(pieces)}, WHOLE)
    assert len(found) == len(pieces)
    for rank, own in found.items():
        assert pieces[rank].flatten()[own.local].equal(WHOLE.flatten()[own.whole])


@pytest.mark.parametrize(
    "pieces",
    [[WHOLE / 3, WHOLE * 2 / 3], [WHOLE[:, :6], WHOLE[:, 7:]], [WHOLE.flip(-1)]],
    ids=["sum", "gap", "own order"],
)
def test_other_forms_have_no_place(pieces):
    assert placements(dict(enumerate(pieces)), WHOLE) == {}
