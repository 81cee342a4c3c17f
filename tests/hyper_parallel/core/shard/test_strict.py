"""What the block adds to single ops: Python's operators, autograd across ops, views and torch's own state."""

import copy
import operator
import threading

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils.checkpoint import checkpoint

from hyper_parallel import strict_layouts
from hyper_parallel.core.shard import DistributedOp, LayoutError, MissingRuleError, layout_of, register_rule
from hyper_parallel.core.shard.dtensors import make_spec, shard_of, token_of, wrap
from hyper_parallel.core.shard.registry import RULES
from tests.hyper_parallel.core.shard.test_dispatcher import COLUMNS, REPLICATED, ROWS, mesh, random, spread


def assert_same(program, wholes, placements):
    """`program` gives a tensor, and the same values and gradients under the rules as on whole tensors."""
    leaves = list(map(spread, wholes, placements))
    with strict_layouts():
        found = program(*leaves).full_tensor()
        found.square().sum().backward()
    expected = program(*wholes)
    expected.square().sum().backward()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close([leaf.grad.full_tensor() for leaf in leaves], [each.grad for each in wholes])


def python_s_operators_reach_their_rules():
    whole = torch.arange(1, 7).view(3, 2)
    binary = "add sub mul truediv floordiv mod pow and_ or_ xor eq ne lt le gt ge"
    for function in (getattr(operator, name) for name in binary.split()):
        x = spread(whole, ROWS)
        with strict_layouts():
            found = [function(x, x), function(x, 2), function(2, x)]
        expected = [function(whole, whole), function(whole, 2), function(2, whole)]
        torch.testing.assert_close([each.full_tensor() for each in found], expected)
    for name in "iadd isub imul ifloordiv imod ipow iand ior ixor".split():  # noqa: SIM905
        x = spread(whole, ROWS)
        with strict_layouts():
            assert getattr(operator, name)(x, 2) is x
        assert x.full_tensor().tolist() == getattr(operator, name)(whole.clone(), 2).tolist()
    assert_same(lambda x: abs(-x).T @ +x, random((3, 2)), [ROWS])


def the_block_refuses_what_dtensor_would_gather_and_leaves_no_trace():
    x = spread(torch.ones(4, 2), ROWS)
    with (
        pytest.raises(LayoutError, match="softmax: dimension 0 of input is split over 'tp'"),
        strict_layouts(),
    ):
        x.softmax(0)
    with strict_layouts():
        for name, call in [
            ("trace", x.trace),
            ("real", lambda: x.real),
            ("nonzero", lambda: torch.nonzero(input=x)),
        ]:
            with pytest.raises(MissingRuleError, match=f"^{name} has no layout rule"):
                call()
        assert torch.eye(2).trace() == 2
        elsewhere = []
        thread = threading.Thread(target=lambda: elsewhere.append(x.softmax(0)))
        thread.start()
        thread.join()
    with CommDebugMode() as communication:
        assert x.softmax(0).full_tensor().tolist() == elsewhere[0].full_tensor().tolist() == [[0.25] * 2] * 4
    assert communication.get_total_counts() > 0
    assert not torch.overrides.has_torch_function((x,))


def dtensor_s_own_methods_and_bookkeeping_work_in_the_block():
    with strict_layouts():
        x = nn.Parameter(spread(torch.arange(6.0).view(3, 2), ROWS))
        assert (x.shape, len(x), x.numel(), x.dtype, x.is_leaf) == ((3, 2), 3, 6, torch.float32, True)
        assert "DTensor" in repr(x)
        assert copy.deepcopy(x).placements == (ROWS,)
        total = x.sum()
        with pytest.raises(LayoutError, match="item: input is partial"):
            total.item()
        assert total.redistribute(placements=[REPLICATED]).item() == 15
        assert (x > 4).any().full_tensor().item() is True
        assert x.detach().amin().full_tensor().item() == 0


def a_plain_tensor_counts_as_a_replica():
    scale = torch.tensor([2.0, -3.0], dtype=torch.float64)
    assert_same(lambda x: scale * x + torch.tensor(1.0), random((3, 2)), [ROWS])
    with (
        strict_layouts(),
        pytest.raises(LayoutError, match="mul: input 2 is a plain tensor, and its gradient"),
    ):
        spread(torch.ones(3, 2), ROWS) * scale.requires_grad_()


def ops_in_place_chain_with_gradients():
    def program(x, y):
        hidden = x * 2
        hidden += y
        hidden.mul_(y)
        hidden[:, 0] = 0.0
        return nn.functional.silu(hidden, inplace=True) + hidden

    assert_same(program, random((3, 2), (2,)), [ROWS, REPLICATED])


def a_write_through_a_view_reaches_its_base_or_is_refused():
    x = spread(torch.zeros(3, 4), ROWS)
    leaf = spread(*random((3, 4)), ROWS)
    with strict_layouts():
        x.view(3, 2, 2)[:, 0].add_(1)
        assert x.full_tensor().tolist() == [[1, 1, 0, 0]] * 3
        base = leaf * 2
        view = base[:, :2]
        for target in (view, base):
            with pytest.raises(LayoutError, match="mul_: input is a view or has been viewed"):
                target.mul_(3)


def a_copy_is_a_copy_even_where_a_shard_needs_none():
    x = spread(torch.zeros(2, 3), ROWS)
    with strict_layouts():
        x.t().contiguous().add_(1)
    assert not x.full_tensor().any()


def two_leaves_never_share_a_gradient_s_memory():
    leaves = [spread(each, ROWS) for each in random((3, 2), (3, 2))]
    incoming = spread(torch.ones(3, 2, dtype=torch.float64), ROWS)
    for _ in range(2):
        with strict_layouts():
            (leaves[0] + leaves[1]).backward(incoming)
    assert [leaf.grad.full_tensor().tolist() for leaf in leaves] == [[[2, 2]] * 3] * 2
    assert incoming.full_tensor().tolist() == [[1, 1]] * 3


def a_tensor_with_several_uses_gets_gradients_of_unlike_layouts():
    def program(x, weight):
        left, right = x.chunk(2, -1)
        return (left @ weight).tanh() * right.sum() + left.sum(-1, keepdim=True)

    assert_same(program, random((3, 4), (2, 5)), [REPLICATED, COLUMNS])


def activation_checkpointing_recomputes_in_the_block():
    def program(x, weight):
        def layer(x):
            with strict_layouts():
                return (x @ weight).tanh()

        return checkpoint(layer, x, use_reentrant=False)

    assert_same(program, random((3, 4), (4, 5)), [REPLICATED, COLUMNS])


def autocast_and_inference_mode_set_the_result_s_kind():
    x, weight = spread(torch.ones(3, 2), ROWS), spread(torch.ones(2, 2), REPLICATED)
    with strict_layouts():
        assert (x @ weight).dtype == torch.float32
        with torch.autocast("cpu", torch.bfloat16):
            assert (x @ weight @ weight).dtype == torch.bfloat16
            head = spread(torch.ones(1, 1, 2, 2), COLUMNS)  # the second rank has none
            assert nn.functional.scaled_dot_product_attention(head, head, head).dtype == torch.bfloat16
        with torch.inference_mode():
            assert (x + 7).view(3, 1, 2).relu_().full_tensor().tolist() == [[[8, 8]]] * 3


def a_position_that_no_rank_holds_raises_on_every_rank():
    table = spread(torch.ones(1, 2), ROWS)
    for position in (-1, 1):
        with strict_layouts(), pytest.raises(IndexError):
            nn.functional.embedding(torch.tensor([position]), table)


def the_part_of_an_empty_shard_never_wins_later():
    whole = torch.tensor([[-3, 4]])
    floats, integers = spread(whole.double(), ROWS), spread(whole, ROWS)
    with strict_layouts():
        assert ((floats.amax(0) - 1) * 2).full_tensor().tolist() == [-8, 6]
        with pytest.raises(LayoutError, match="sub: input is partial"):
            integers.amax(0) - 1


def the_infinite_norm_takes_an_empty_batch():
    x = spread(torch.zeros(0, 3, 4), REPLICATED)
    with strict_layouts():
        assert torch.linalg.vector_norm(x, torch.inf, -2).shape == x.norm(torch.inf, -2).shape == (0, 4)


def a_custom_op_gets_a_user_s_rule():
    @torch.library.custom_op("strict_test::triple", mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        return 3 * x

    triple.register_fake(torch.empty_like)
    triple.register_autograd(lambda ctx, gradient: 3 * gradient)

    class Rule(DistributedOp):
        def infer_layout(self, cache_values):
            return (cache_values[0],), None

    with strict_layouts(), pytest.raises(MissingRuleError, match="triple"):
        triple(spread(torch.ones(3), ROWS))
    register_rule(Rule("triple"), torch.ops.strict_test.triple)
    assert_same(triple, random((3,)), [ROWS])
    del RULES[torch.ops.strict_test.triple], RULES[torch.ops.strict_test.triple.default]


def the_private_shortcuts_build_what_from_local_builds():
    local = torch.ones(3, 2)
    public = DTensor.from_local(local, mesh(), [Partial()])
    private = wrap(local, make_spec(mesh(), layout_of(public), (3, 2), (2, 1), local.dtype))
    assert shard_of(private) is local
    assert private.__tensor_flatten__() == public.__tensor_flatten__()
    assert (private.stride(), private.device, vars(private)) == (public.stride(), public.device, vars(public))
    assert token_of(private) is token_of(public)
    assert token_of(public) is not token_of(DTensor.from_local(local, mesh(), [Partial("avg")]))


@pytest.mark.parametrize(
    "scenario",
    [
        python_s_operators_reach_their_rules,
        the_block_refuses_what_dtensor_would_gather_and_leaves_no_trace,
        dtensor_s_own_methods_and_bookkeeping_work_in_the_block,
        a_plain_tensor_counts_as_a_replica,
        ops_in_place_chain_with_gradients,
        a_write_through_a_view_reaches_its_base_or_is_refused,
        a_copy_is_a_copy_even_where_a_shard_needs_none,
        two_leaves_never_share_a_gradient_s_memory,
        a_tensor_with_several_uses_gets_gradients_of_unlike_layouts,
        activation_checkpointing_recomputes_in_the_block,
        autocast_and_inference_mode_set_the_result_s_kind,
        a_position_that_no_rank_holds_raises_on_every_rank,
        the_part_of_an_empty_shard_never_wins_later,
        the_infinite_norm_takes_an_empty_batch,
        a_custom_op_gets_a_user_s_rule,
        the_private_shortcuts_build_what_from_local_builds,
    ],
)
def test_on_two_ranks(ranks, scenario):
    ranks(2).run(scenario)
