import pytest
import torch
from torch.distributed.tensor import Replicate

from hyper_parallel import strict_layouts
from hyper_parallel.core.shard import LayoutError
from tests.hyper_parallel.core.shard.test_dispatcher import COLUMNS, ROWS, spread

WHOLE = torch.arange(24.0).view(4, 6)


def chunks_by_axis():
    by_rows, by_columns = spread(WHOLE, ROWS), spread(WHOLE, COLUMNS)
    with strict_layouts():
        with pytest.raises(LayoutError, match="dimension 1"):
            by_columns.chunk(chunks=2, axis=1)
        return by_rows.chunk(2, axis=1)[1].full_tensor()


def test_axis_is_another_name_for_dim(ranks):
    assert all(found.equal(WHOLE[:, 3:]) for found in ranks(2).run(chunks_by_axis))


def write_through_a_view_that_was_copied():
    by_rows = spread(WHOLE, ROWS)
    with strict_layouts():
        gathered = by_rows.T.redistribute(placements=[Replicate()])
        with pytest.raises(LayoutError, match="forced a copy"):
            gathered.T.view(-1).zero_()


def test_a_write_that_would_be_lost_is_refused(ranks):
    ranks(2).run(write_through_a_view_that_was_copied)
