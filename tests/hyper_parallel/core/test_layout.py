import itertools
import pickle
import re

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

from hyper_parallel.core import Layout

MESH = Layout((2, 4), ("dp", "tp"))


def test_entries_by_name_and_by_number():
    layout = MESH("dp", "None")
    assert (layout.alias_tensor_map, layout.tensor_map) == (("dp", "None"), (1, -1))
    assert MESH("None", ("dp", "tp")).tensor_map == (-1, (1, 0))
    assert MESH(("tp",)).alias_tensor_map == (("tp",),)
    assert MESH().tensor_map == ()
    assert MESH.tensor_map is None


def test_with_partial_makes_a_copy():
    layout = MESH("dp")
    pending = layout.with_partial("tp", "max")
    assert (pending.partial, pending.is_partial()) == ((None, "max"), True)
    assert (layout.partial, layout.is_partial()) == ((None, None), False)
    assert pending("dp") == layout


def test_a_layout_is_a_value():
    layout = MESH("dp", "None").with_partial("tp", "sum")
    same = Layout([2, 4], ["dp", "tp"])(("dp",), "None").with_partial("tp", "sum")
    assert {layout, same, pickle.loads(pickle.dumps(layout)), eval(repr(layout))} == {layout}
    assert len({MESH, MESH(), MESH("dp"), MESH(("dp", "tp")), MESH(("tp", "dp")), layout}) == 6
    with pytest.raises(AttributeError):
        layout.partial = (None, None)


def test_placements():
    assert MESH("None", "dp").to_placements() == (Shard(1), Replicate())
    assert MESH(("dp", "tp")).to_placements() == (Shard(0), Shard(0))
    assert MESH("tp").with_partial("dp", "avg").to_placements() == (Partial("avg"), Shard(0))
    assert MESH.from_placements([Partial(), Shard(-1)], 2) == MESH("None", "tp").with_partial("dp", "sum")


@pytest.mark.parametrize("mesh_shape", [(2, 3, 4), (2, 2, 2)])
def test_every_order_of_axes_survives_placements(mesh_shape):
    mesh = Layout(mesh_shape, ("a", "b", "c"))
    for count in (1, 2, 3):
        for axes in itertools.permutations("abc", count):
            layout = mesh("None", axes)
            assert mesh.from_placements(layout.to_placements(), 2) == layout


def test_an_axis_of_size_one_may_cut_first():
    layout = Layout((2, 1), ("dp", "tp"))(("tp", "dp"))
    assert layout.from_placements(layout.to_placements(), 1) == layout


def compare_shards_with_torch():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    for outer, inner in [("dp", "tp"), ("tp", "dp")]:
        layout = Layout((2, 2), ("dp", "tp"))((outer, inner))
        number = 2 * mesh.get_local_rank(outer) + mesh.get_local_rank(inner)
        for size in range(1, 10):
            tensor = distribute_tensor(torch.arange(size), mesh, layout.to_placements(), src_data_rank=None)
            assert tensor.to_local().tolist() == list(layout.shard_ranges(0, size)[number]), (layout, size)


def test_torch_cuts_as_the_layout_says_in_either_order(ranks):
    """Also pins the private placement that the second order needs."""
    ranks(4).run(compare_shards_with_torch)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Layout((2, 0), ("dp", "tp")), "mesh_shape=(2, 0)"),
        (lambda: Layout((True,), ("dp",)), "mesh_shape=(True,)"),
        (lambda: Layout(2, ("dp",)), "mesh_shape=2"),
        (lambda: Layout((2, 2), "dp"), "alias_name='dp'"),
        (lambda: Layout((2, 2), ("dp",)), "alias_name=('dp',)"),
        (lambda: Layout((2, 2), ("dp", "dp")), "alias_name=('dp', 'dp')"),
        (lambda: Layout((2,), ("None",)), "alias_name=('None',)"),
        (lambda: MESH("cp"), "alias_tensor_map=('cp',)"),
        (lambda: MESH(None), "alias_tensor_map=(None,)"),
        (lambda: MESH(["dp"]), "alias_tensor_map=(['dp'],)"),
        (lambda: MESH(()), "alias_tensor_map=((),)"),
        (lambda: MESH("dp", ("tp", "dp")), "'dp' twice"),
        (lambda: MESH("dp").with_partial("cp", "sum"), "axis='cp'"),
        (lambda: MESH("dp").with_partial("dp", "sum"), "axis='dp' splits dimension 0"),
        (lambda: MESH("dp").with_partial("tp", "product"), "op='product'"),
        (lambda: MESH("dp").shard_ranges(1, 4), "dim=1"),
        (lambda: MESH.to_placements(), "only a mesh"),
        (lambda: MESH.from_placements([Shard(0)], 1), "placements=[Shard(dim=0)]"),
        (lambda: MESH.from_placements([Shard(1), Replicate()], 1), "ndim=1"),
        (lambda: MESH.from_placements([Partial("product"), Replicate()], 1), "product"),
    ],
)
def test_a_bad_argument_is_named(make, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        make()
