"""What the families of samples share."""

from collections.abc import Iterator

from conformance.ports.hyper_parallel.layout_oracle.samples import Draw, Sample

Samples = Iterator[Sample]

LINEAR, MONOTONE, ANY = "sum avg", "max min", "sum avg max min"


def a_dim(draw: Draw, least: int = 1) -> tuple[str, int]:
    """Labels of which one is upper-case and not empty, and its dimension as a caller may write it."""
    labels = draw.labels(least)
    dim = draw.choice(range(-len(labels), len(labels))[::-1])
    draw.size(labels[0], least=int(dim % len(labels) == 0))  # first, for the fixed sizes' order
    draw.size(labels[dim], least=1)
    return labels.replace(labels[dim], labels[dim].upper()), dim


def broadcast_from(draw: Draw, labels: str) -> str:
    """With leading dimensions left out, and others of size 1."""
    kept = labels[draw.choice(range(len(labels) + 1)) :]
    return "".join(draw.choice([label, "1"]) for label in kept)


def a_number(draw: Draw) -> float:
    return draw.choice([2, -1.5, 1, 0.75])
