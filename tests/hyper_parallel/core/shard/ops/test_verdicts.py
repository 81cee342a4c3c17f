"""The rules' pure halves. That accepted layouts give right numbers is for the layout oracle to show."""

import re

import pytest
import torch

from hyper_parallel.core import Layout
from hyper_parallel.core.shard import rule_for
from hyper_parallel.core.shard.ops.parallel_inplace_scatter_value import InplaceScatterValueDistributedOp

MESH = Layout((2, 4), ("dp", "tp"))
ROWS, COLUMNS, WHOLE = MESH("dp", "None"), MESH("None", "tp"), MESH("None", "None")
PENDING = WHOLE.with_partial("tp", "sum")
SCATTER = InplaceScatterValueDistributedOp("scatter_")
MATRIX = [False, False]


@pytest.mark.parametrize("dim", [1, -1])
def test_scatter_keeps_the_input_layout(dim):
    cache_values = [ROWS, ROWS, dim]
    assert SCATTER.infer_layout(cache_values) == ((ROWS,), None)
    assert SCATTER.get_expand_impl(torch.Tensor.scatter_, ((ROWS,), None), cache_values) is None


@pytest.mark.parametrize(
    ("cache_values", "message"),
    [
        ([None, ROWS, 1], "input is a plain tensor"),
        ([ROWS, None, 1], "index is a plain tensor"),
        ([PENDING, WHOLE, 1], "input is partial"),
        ([WHOLE, PENDING, 1], "index is partial"),
        ([ROWS, ROWS, True], "dim=True is no integer"),
        ([ROWS, ROWS, 1.0], "dim=1.0 is no integer"),
        ([ROWS, ROWS, 2], "dim=2 is out of range"),
        ([ROWS, ROWS, -3], "dim=-3 is out of range"),
        ([ROWS, MESH("dp"), 1], "input has 2 dimensions, but index has 1"),
        ([ROWS, Layout((2, 2), ("dp", "tp"))("dp", "None"), 1], "input and index are on different meshes"),
        ([ROWS, WHOLE, 1], "dimension 0 is split over 'dp' in input, but unsplit in index"),
        ([MESH(("dp", "tp"), "None"), MESH(("tp", "dp"), "None"), 1], "dimension 0 is split over 'dp' then"),
        ([COLUMNS, COLUMNS, 1], "input is split over 'tp' along dim=1"),
        ([WHOLE, COLUMNS, -1], "index is split over 'tp' along dim=1"),
    ],
)
def test_scatter_refuses(cache_values, message):
    with pytest.raises(ValueError, match=re.escape(f"scatter_: {message}")):
        SCATTER.infer_layout(cache_values)


def test_linear_on_two_axes():
    inferred = rule_for(torch.nn.functional.linear).infer_layout([MESH("dp", "tp"), COLUMNS])
    assert inferred == ((ROWS.with_partial("tp", "sum"),), None)


@pytest.mark.parametrize(
    ("func", "cache_values", "message"),
    [
        (torch.nn.functional.linear, [ROWS, ROWS], "'dp' would have to split dimension 0 and also split"),
        (torch.nn.functional.linear, [MESH("None", ("dp", "tp")), MESH("None", ("tp", "dp"))], "the last"),
        (torch.sum, [PENDING, None, False, torch.int64], "would round each part"),
        (torch.sum, [WHOLE.with_partial("tp", "max"), None, False, None], "pending max on 'tp'"),
        (torch.add, [[(PENDING, MATRIX), None], False], "other is not, and would count once for each rank"),
        (torch.add, [[(ROWS, MATRIX), (ROWS, [True, False])], False], "-2 of other is broadcast"),
        (torch.add, [[(ROWS, MATRIX), (None, MATRIX)], False], "other is a plain tensor"),
        (torch.mul, [[(MESH(("dp", "tp")), [False]), (MESH(("tp", "dp")), [False])], False], "dimension -1"),
    ],
)
def test_a_refusal_names_the_op_and_the_reason(func, cache_values, message):
    with pytest.raises(ValueError, match=f"^{func.__name__}: .*{re.escape(message)}"):
        rule_for(func).infer_layout(cache_values)
