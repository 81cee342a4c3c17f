"""Finds refusals of layouts in which the op, run on each rank's pieces as they are, would have been right."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from conformance.ports.hyper_parallel.layout_oracle import pieces
from conformance.ports.hyper_parallel.layout_oracle.examples import (
    REDUCTIONS,
    Example,
    Place,
    Spread,
    name_output,
)
from conformance.ports.hyper_parallel.layout_oracle.unsplit import Expected, run_plainly, unsplit_results

# Few truth values or indices can agree by chance, so a find must hold for all of these.
_SEEDS = range(6)
# Pieces that don't fit kill the process in its fused kernel, and empty ones in any.
_ATTENTION = "scaled_dot_product_attention"


def needless_among(refused: Sequence[Example]) -> list[bool]:
    """For examples on a mesh of one axis."""
    with sdpa_kernel(SDPBackend.MATH):
        return [_is_needless(example) for example in refused]


def _is_needless(example: Example) -> bool:
    fitting: list[set[Place]] | None = None
    for seed in _SEEDS:
        found = _fitting_places(example, seed)
        fitting = found if fitting is None else [old & new for old, new in zip(fitting, found, strict=False)]
        if not fitting or not all(fitting):
            return False
    return True


def _fitting_places(example: Example, seed: int) -> list[set[Place]]:
    """For each output, the places under which the ranks' local results stand for it."""
    sample, mesh = example.sample, example.mesh
    by_rank, in_place, are_numbers = [], False, False
    for at in pieces.coordinates(mesh):
        inputs = [
            pieces.input_piece(slot, number, seed, spread, mesh, at).clone()
            for number, (slot, spread) in enumerate(zip(sample.slots, example.spreads, strict=True))
        ]
        if example.op == _ATTENTION and not all(each.numel() for each in inputs):
            return []
        try:
            outputs, are_numbers = run_plainly(example.form, sample, inputs)
        except Exception:  # whatever the local op raises, the refusal was needed
            return []
        by_rank.append(outputs)
        in_place = inputs[0]._version > 0
    results = unsplit_results(example.form, sample, seed, False)
    if {len(outputs) for outputs in by_rank} != {sum(name.startswith("output") for name in results)}:
        return []
    fitting = []
    for number, locals_ in enumerate(zip(*by_rank, strict=True)):
        expected = results[name_output(number)]
        places: Sequence[Place] = [None, *range(expected.whole.ndim), *REDUCTIONS]
        places = example.spreads[0].places if in_place else [None] if are_numbers else places
        fitting.append({place for place in places if _fits(expected, locals_, Spread.of(place), mesh)})
    return fitting


def _fits(expected: Expected, locals_: Sequence[Tensor], spread: Spread, mesh: tuple[int, ...]) -> bool:
    if [each.shape for each in locals_] != [shape for shape, _ in expected.shards(spread, mesh)]:
        return False
    return not expected.differences([each.flatten().tolist() for each in locals_], spread, mesh)
