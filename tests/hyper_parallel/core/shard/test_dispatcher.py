import functools

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.functional import dropout, linear, one_hot, silu

from hyper_parallel import Layout
from hyper_parallel.core.shard import DistributedOp, dispatch, register_rule
from hyper_parallel.core.shard.registry import RULES

scatter_ = torch.Tensor.scatter_
REPLICATED, ROWS, COLUMNS = Replicate(), Shard(0), Shard(1)


@functools.cache
def mesh():
    return init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))


def spread(whole, placement):
    tensor = distribute_tensor(whole.detach().clone(), mesh(), [placement], src_data_rank=None)
    return tensor.requires_grad_(whole.requires_grad)


def random(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def first_column(rows):
    return torch.zeros(rows, 1, dtype=torch.long)


def an_mlp_needs_no_collective_and_its_input_gradient_stays_pending():
    def mlp(call, x, up, down, bias):
        return call(torch.sum, call(linear, call(silu, call(linear, x, up)), down, bias=bias))

    wholes = random((3, 4), (5, 4), (4, 5), (4,))
    leaves = list(map(spread, wholes, [REPLICATED, ROWS, COLUMNS, REPLICATED]))
    with CommDebugMode() as communication:
        loss = mlp(dispatch, *leaves)
        loss.backward()
    assert communication.get_total_counts() == 0
    assert [leaf.grad.placements for leaf in leaves] == [(Partial(),), (ROWS,), (COLUMNS,), (Partial(),)]
    expected = mlp(lambda func, *args, **kwargs: func(*args, **kwargs), *wholes)
    expected.backward()
    torch.testing.assert_close(loss.full_tensor(), expected)
    torch.testing.assert_close([leaf.grad.full_tensor() for leaf in leaves], [each.grad for each in wholes])


def a_pending_gradient_is_reduced_where_it_meets_a_replicated_result():
    x, weight = random((3, 4), (5, 4))
    leaf = spread(x, REPLICATED)
    hidden = dispatch(torch.tanh, leaf)
    dispatch(linear, hidden, spread(weight, ROWS)).full_tensor().square().sum().backward()
    linear(x.tanh(), weight).square().sum().backward()
    torch.testing.assert_close(leaf.grad.full_tensor(), x.grad)


def a_tensor_used_twice_gets_both_gradients():
    (x,) = random((3, 2))
    leaf = spread(x, ROWS)
    dispatch(torch.sum, dispatch(torch.mul, leaf, other=leaf)).backward()
    torch.testing.assert_close(leaf.grad.full_tensor(), 2 * x.detach())


def scatter_changes_its_target_and_takes_a_shorter_index_that_lines_up():
    target = spread(torch.zeros(4, 2), ROWS)
    assert dispatch(scatter_, target, dim=1, index=spread(first_column(3), ROWS), value=5) is target
    assert target.full_tensor().tolist() == [[5, 0], [5, 0], [5, 0], [0, 0]]
    with pytest.raises(ValueError, match="scatter_: the shards of index don't line up"):
        dispatch(scatter_, target, 1, spread(first_column(2), ROWS), 5)


def scatter_keeps_autograd_s_guards():
    leaf, index = spread(*random((4, 2)), ROWS), spread(first_column(4), ROWS)
    with pytest.raises(RuntimeError, match="leaf"):
        dispatch(scatter_, leaf, 1, index, 5)
    for exp in (torch.exp, functools.partial(dispatch, torch.exp)):
        for tracked in (True, False):
            saved = exp(leaf)
            loss = dispatch(torch.sum, saved)
            with torch.set_grad_enabled(tracked):
                dispatch(scatter_, saved, 1, index, 5)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()


def a_cached_verdict_for_1_does_not_serve_true():
    target, index = spread(torch.zeros(4, 2), ROWS), spread(first_column(4), ROWS)
    dispatch(scatter_, target, 1, index, 5)
    with pytest.raises(ValueError, match="dim=True"):
        dispatch(scatter_, target, True, index, 5)


def a_user_s_rule_is_asked_once_and_never_sees_a_pending_sum():
    calls = []

    def double(tensor):
        return 2 * tensor

    class Rule(DistributedOp):
        def preprocess(self, args, kwargs):
            calls.append("preprocess")
            return super().preprocess(args, kwargs)

        def infer_layout(self, cache_values):
            calls.append("infer_layout")
            return (cache_values[0],), None

        def get_expand_impl(self, func, infer_result, cache_values):
            calls.append("get_expand_impl")

    register_rule(Rule("double"), double)
    for size in (3, 5):
        assert dispatch(double, spread(torch.ones(size), ROWS)).full_tensor().tolist() == [2] * size
    assert calls == ["preprocess", "infer_layout", "get_expand_impl", "preprocess"]
    with pytest.raises(ValueError, match="pending sum on 'tp'"):
        dispatch(double, DTensor.from_local(torch.ones(3), mesh(), [Partial()]))
    del RULES[double]  # other tests share these ranks


def a_user_s_layout_must_fit_the_result():
    def row_sums(tensor):
        return tensor.sum(1)

    class Rule(DistributedOp):
        def infer_layout(self, cache_values):
            return layouts, None

    tp = Layout((2,), ("tp",))
    for layouts, message in [  # noqa: B007
        ((tp("None"),), r"this rank holds \(4,\), but the local op gave \(2,\)"),
        ((tp("tp", "None"),), r"for a result of shape \(4,\) on"),
        ((Layout((2,), ("dp",))("dp"),), r"for a result of shape \(4,\) on"),
        (tp("tp"), "no tuple of layouts"),
    ]:
        register_rule(Rule("row_sums"), row_sums, replace=True)
        for tracked in (False, True):
            with pytest.raises(RuntimeError, match=f"row_sums: its rule gives .*{message}"):
                dispatch(row_sums, spread(torch.ones(4, 3, requires_grad=tracked), ROWS))
    del RULES[row_sums]


def a_type_is_named_or_cast_to():
    x = spread(torch.ones(3), ROWS)
    assert dispatch(torch.Tensor.type, x) == "torch.FloatTensor"
    assert dispatch(torch.Tensor.type, x, torch.LongTensor).dtype == torch.int64
    assert dispatch(torch.Tensor.cpu, x) is dispatch(torch.Tensor.type, x, "torch.FloatTensor") is x


def calls_that_a_rule_would_misread_are_refused():
    x = spread(torch.ones(4, 2), ROWS)
    other_ranks = DeviceMesh("cpu", [1, 0], mesh_dim_names=("tp",))
    elsewhere = DTensor.from_local(torch.ones(2, 2), other_ranks, [ROWS])
    for call, message in [
        (lambda: dispatch(torch.add, x, elsewhere), "add: .*different meshes"),
        (lambda: dispatch(torch.add, x, torch.ones(4, 2)), "add: .*dimension 0 of other is unsplit"),
        (
            lambda: dispatch(torch.Tensor.add_, torch.ones(2), spread(torch.ones(2), REPLICATED)),
            "add_: .*plain",
        ),
        (lambda: dispatch(torch.sum, x, axis=0), "sum: .*axis"),
        (lambda: dispatch(torch.neg, x, out=x), "neg: out="),
        (lambda: dispatch(scatter_, x, 1, first_column(4), 5), "scatter_: index is a plain tensor"),
        (lambda: dispatch(dropout, x, 0.5), "dropout: .*random states"),
        (lambda: dispatch(torch.Tensor.to, x, "meta"), "to: input would leave its mesh's device"),
        (lambda: dispatch(torch.Tensor.view, x, torch.int32), "view: input is viewed as another dtype"),
        (lambda: dispatch(torch.Tensor.__getitem__, x, x > 0), "__getitem__: index is a mask"),
        (lambda: dispatch(torch.zeros_like, x, requires_grad=True), "zeros_like: requires_grad is set"),
        (lambda: dispatch(torch.max, x, spread(torch.ones(4, 2), COLUMNS)), "max: .*dimension 0 of other"),
        (lambda: dispatch(torch.Tensor.type, x, "torch.cuda.FloatTensor"), "type: input would leave"),
        (lambda: dispatch(torch.Tensor.type, x, "torch.Floaty"), "type: dtype='torch.Floaty'"),
        (lambda: dispatch(one_hot, x.long()), "one_hot: .*pass num_classes"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def whole_shapes_must_fit_even_where_the_shards_do():
    with pytest.raises(RuntimeError, match=r"broadcast|must match"):
        dispatch(torch.add, spread(torch.ones(4), ROWS), spread(torch.ones(3), ROWS))


def a_second_derivative_is_refused():
    leaf = spread(*random((3,)), ROWS)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        torch.autograd.grad(dispatch(torch.sum, leaf), leaf, create_graph=True)


@pytest.mark.parametrize(
    "scenario",
    [
        an_mlp_needs_no_collective_and_its_input_gradient_stays_pending,
        a_pending_gradient_is_reduced_where_it_meets_a_replicated_result,
        a_tensor_used_twice_gets_both_gradients,
        scatter_changes_its_target_and_takes_a_shorter_index_that_lines_up,
        scatter_keeps_autograd_s_guards,
        a_cached_verdict_for_1_does_not_serve_true,
        a_user_s_rule_is_asked_once_and_never_sees_a_pending_sum,
        a_user_s_layout_must_fit_the_result,
        a_type_is_named_or_cast_to,
        calls_that_a_rule_would_misread_are_refused,
        whole_shapes_must_fit_even_where_the_shards_do,
        a_second_derivative_is_refused,
    ],
)
def test_on_two_ranks(ranks, scenario):
    ranks(2).run(scenario)


def test_an_op_with_no_rule_names_itself():
    with pytest.raises(NotImplementedError, match="trace has no layout rule"):
        dispatch(torch.trace, torch.eye(2))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (DistributedOp("sum"), "op_name='sum' already has a rule"),
        (DistributedOp("unheard_of"), "no function for op_name='unheard_of'"),
        (DistributedOp, "no instance"),
    ],
)
def test_a_bad_registration_is_refused(rule, message):
    with pytest.raises(ValueError, match=message):
        register_rule(rule)
