"""The rules' pure halves. That accepted layouts give right numbers is for the layout oracle to show."""

import re

import pytest
import torch
from torch.nn.functional import cross_entropy, linear

from hyper_parallel.core import Layout
from hyper_parallel.core.shard import rule_for
from hyper_parallel.core.shard.operands import Operand
from hyper_parallel.core.shard.ops.parallel_inplace_scatter_value import InplaceScatterValueDistributedOp

MESH = Layout((2, 4), ("dp", "tp"))
ROWS, COLUMNS, WHOLE = MESH("dp", "None"), MESH("None", "tp"), MESH("None", "None")
PENDING = WHOLE.with_partial("tp", "sum")
SCATTER = InplaceScatterValueDistributedOp("scatter_")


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


def operand(layout, shape=(8, 8), dtype=torch.float32):
    return Operand(layout, shape, dtype, (0, 0))


def infer(func, *args, **kwargs):
    return rule_for(func).infer_layout([args, kwargs])[0]


def test_linear_on_two_axes():
    assert infer(linear, operand(MESH("dp", "tp")), operand(COLUMNS)) == (ROWS.with_partial("tp", "sum"),)


def test_an_empty_vector_among_vectors_may_hold_a_pending_sum():
    pending = MESH("None").with_partial("tp", "sum")
    assert infer(torch.cat, [operand(pending, (3,)), operand(pending, (0,))]) == (pending,)


def test_heads_come_out_of_features_only_where_the_ranks_divide_them():
    assert infer(torch.reshape, operand(COLUMNS, (3, 24)), (3, 4, 6)) == (MESH("None", "tp", "None"),)
    with pytest.raises(ValueError, match=r"reshape: dimension 1 of input is split over 'tp', but no dim"):
        infer(torch.reshape, operand(COLUMNS, (3, 24)), (3, 6, 4))


@pytest.mark.parametrize(
    ("func", "args", "message"),
    [
        (
            linear,
            [operand(ROWS)] * 2,
            "'dp' splits dimension 0 of input and also splits dimension 0 of weight",
        ),
        (
            linear,
            [operand(MESH("None", ("dp", "tp"))), operand(MESH("None", ("tp", "dp")))],
            "'dp' then 'tp', but dimension 1 of weight is split over 'tp' then 'dp'; redistribute",
        ),
        (torch.Tensor.bfloat16, [operand(PENDING)], "pending sum on 'tp'"),
        (torch.sum, [operand(WHOLE.with_partial("tp", "max"))], "pending max on 'tp'"),
        (torch.sum, [operand(ROWS.with_partial("tp", "avg"), dtype=torch.int64)], "int64 can't hold"),
        (torch.add, [operand(PENDING), 2], "2 is not, and would count once for each rank; reduce it"),
        (
            torch.add,
            [operand(ROWS), operand(ROWS, (1, 8))],
            "dimension 0 of other is split over 'dp', but it is b",
        ),
        (torch.mul, [operand(PENDING)] * 2, "other is partial, with a pending sum on 'tp', but so is input"),
        (torch.cat, [[operand(WHOLE), operand(ROWS)]], "dimension 0 of tensors[1] is split over 'dp'"),
        (
            torch.where,
            [operand(WHOLE.with_partial("dp", "max"), dtype=torch.bool), operand(WHOLE), 0],
            "condition is partial",
        ),
        (cross_entropy, [operand(ROWS), operand(MESH("dp"), (8,), torch.int64)], "use reduction='sum'"),
    ],
)
def test_a_refusal_names_the_op_and_the_reason(func, args, message):
    with pytest.raises(ValueError, match=f"^{func.__name__}: .*{re.escape(message)}"):
        infer(func, *args)
