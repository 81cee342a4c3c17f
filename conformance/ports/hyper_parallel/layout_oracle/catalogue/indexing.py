"""Samples for reading and writing by index."""

from functools import partial

from conformance.ports.hyper_parallel.layout_oracle.catalogue.common import (
    ANY,
    LINEAR,
    Samples,
    a_dim,
    broadcast_from,
)
from conformance.ports.hyper_parallel.layout_oracle.samples import Draw, Sample, SampleFunction, Slot

_ALL = slice(None)


def _getitem(draw: Draw) -> Samples:
    rows, columns = draw.size("a", least=1), draw.size("c", least=1)
    part = draw.choice([slice(1, None), slice(None, -1), slice(0, None, 2), -1])
    for labels, index in [
        ("bC", (..., part)),
        ("Ab", (part, None)),
        ("ab", (slice(0, rows), None, _ALL)),
        ("Ab", draw.tensor("ij", "index", rows)),
        ("bAC", (_ALL, draw.tensor("i", "index", rows), draw.tensor("i", "index", columns))),
        ("AbC", (draw.tensor("i", "index", rows), _ALL, draw.tensor("1", "index", columns))),
        ("AbC", (0, _ALL, draw.tensor("i", "index", columns))),
    ]:
        yield Sample(draw.tensor(labels), index).lets_through(ANY, [0])


def _distinct(draw: Draw, label: str) -> Slot:
    """Which of two writes to one place wins is not defined."""
    size = draw.size(label, least=1)
    draw.fix(i=draw.choice([(size + 1) // 2, *range(size + 1)]))
    return draw.tensor("I", "distinct", size)


def _setitem(draw: Draw) -> Samples:
    index = _distinct(draw, "a")
    x = draw.tensor("Ab")
    yield Sample(x, index, draw.tensor("Ib")).lets_through(ANY, [0, 2])
    yield Sample(x, -1, draw.tensor(broadcast_from(draw, "b"))).lets_through(ANY, [0, 1])
    yield Sample(x, (slice(1, None), ...), 2.0)


def _index_put(draw: Draw) -> Samples:
    index = _distinct(draw, "a")
    x, values = draw.tensor("Ab"), draw.tensor("Ib")
    yield Sample(x, (index,), values).lets_through(ANY, [0, 2])
    repeating = draw.tensor("I", "index", draw.size("a"))
    yield Sample(x, (repeating,), values, accumulate=True).lets_through(LINEAR, [0, 2])


def _embedding(draw: Draw) -> Samples:
    rows = draw.size("v", least=1)
    ids, table = draw.tensor(draw.labels(most=2), "index", rows), draw.tensor("vw")
    yield Sample(ids, table).lets_through(ANY, [1])
    yield Sample(ids, table, padding_idx=draw.choice([-2 if rows > 1 else -1, 0])).lets_through(ANY, [1])


def _index_select(draw: Draw) -> Samples:
    labels, dim = a_dim(draw)
    index = draw.tensor(draw.choice(["i", ""]), "index", draw.size(labels[dim]))
    yield Sample(draw.tensor(labels.lower()), dim, index).lets_through(ANY, [0])


def _shorter(draw: Draw, x: Slot, dim: int) -> tuple[Slot, Slot]:
    """Whether a shorter index lines up depends on the mesh, so there a rule may go either way."""
    shape = [draw.choice([size // 2, max(size - 1, 0), size]) for size in x.shape]
    shape[dim] = 1
    labels = x.labels.upper()
    return Slot(x.shape, labels), Slot(tuple(shape), labels, "index", x.shape[dim])


def _gather(draw: Draw) -> Samples:
    labels, dim = a_dim(draw)
    x = draw.tensor(labels.lower())
    index = draw.tensor(labels.replace(labels[dim], "i"), "index", x.shape[dim])
    yield Sample(x, dim, index).lets_through(ANY, [0])
    wider, shorter = _shorter(draw, x, dim)
    yield Sample(wider, dim, shorter)


def _one_hot(draw: Draw) -> Samples:
    yield Sample(draw.tensor(draw.labels(most=2), "index", 3), num_classes=draw.choice([3, 5]))


def _scatter(draw: Draw) -> Samples:
    labels, dim = a_dim(draw)
    x = draw.tensor(labels)
    # With one write for each line, none collide.
    single = labels.replace(labels[dim], "1")
    yield Sample(x, dim, draw.tensor(single, "index", x.shape[dim]), draw.tensor(single)).lets_through(
        ANY, [0, 2]
    )
    # Long lines with few writes, so that a lost write shows.
    yield Sample(Slot((draw.size("a"), 7), "aX"), 1, Slot((draw.size("a"), 2), "aY", "index", 7), 9.0)
    wider, shorter = _shorter(draw, x, dim)
    yield Sample(wider, dim, shorter, 9.0)


def _scatter_add(draw: Draw) -> Samples:
    labels, dim = a_dim(draw)
    x, written = draw.tensor(labels), labels.replace(labels[dim], "I")
    index = draw.tensor(written, "index", x.shape[dim])
    yield Sample(x, dim, index, draw.tensor(written)).lets_through(LINEAR, [0, 2])
    wider, shorter = _shorter(draw, x, dim)
    yield Sample(wider, dim, shorter, Slot(shorter.shape, shorter.labels))


def _by_index(draw: Draw, passes: str) -> Samples:
    labels, dim = a_dim(draw)
    index = _distinct(draw, labels[dim])
    source = draw.tensor(labels.replace(labels[dim], "I"))
    yield Sample(draw.tensor(labels), dim, index, source).lets_through(passes, [0, 2])


def _index_fill(draw: Draw) -> Samples:
    labels, dim = a_dim(draw)
    yield Sample(draw.tensor(labels), dim, _distinct(draw, labels[dim]), 9.0).lets_through("avg max min", [0])


def _masked_scatter(draw: Draw) -> Samples:
    a, b = draw.size("a"), draw.size("b")
    yield Sample(draw.tensor("Ab"), draw.tensor("A1", "bool"), draw.tensor("Ab")).lets_through(ANY, [0, 2])
    yield Sample(draw.tensor("AB"), draw.tensor("AB", "bool"), Slot((a * b,), "X")).lets_through(ANY, [0, 2])
    draw.size("c", least=2)
    yield Sample(draw.tensor("AC"), draw.tensor("AC", "bool"), draw.tensor("AC"))


SAMPLES: dict[str, SampleFunction] = {
    "__getitem__": _getitem,
    "__setitem__": _setitem,
    "index_put index_put_": _index_put,
    "embedding": _embedding,
    "index_select": _index_select,
    "gather": _gather,
    "one_hot": _one_hot,
    "scatter scatter_": _scatter,
    "scatter_add scatter_add_": _scatter_add,
    "index_add index_add_": partial(_by_index, passes=LINEAR),
    "index_copy index_copy_": partial(_by_index, passes=ANY),
    "index_fill index_fill_": _index_fill,
    "masked_scatter masked_scatter_": _masked_scatter,
}
