import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance.compare.shard_map import UNKNOWN, Numbering, find_pieces


def rearranged(weights):
    fused = torch.cat([weights["b"][::2], weights["a"][3:]]).T
    return torch.cat([fused, fused.new_zeros(1, fused.shape[1])])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_fused_transposed_padded_weights_are_traced_even_when_values_repeat(dtype):
    shapes = {"a": (30, 20), "b": (10, 20)}
    reference = {name: torch.ones(shape, dtype=dtype) for name, shape in shapes.items()}
    digits = []
    for place in range(Numbering(dtype).digit_count(800)):
        marked = {name: weight.clone() for name, weight in reference.items()}
        Numbering(dtype).write_digit(marked, place)
        digits.append(rearranged(marked))

    pieces = list(find_pieces(0, "fused", rearranged(reference), Numbering(dtype).read(digits), reference))

    gradients = {"a": torch.arange(600.0).view(30, 20), "b": -torch.arange(200.0).view(10, 20)}
    assert [(piece.reference_name, len(piece.reference_index)) for piece in pieces] == [
        ("a", 540),
        ("b", 100),
    ]
    for piece in pieces:
        assert piece.of_local(rearranged(gradients)).equal(
            piece.of_reference(gradients[piece.reference_name])
        )


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(st.tuples(st.integers(UNKNOWN, 6), st.sampled_from([True, True, False])), max_size=4))
def test_an_element_counts_only_with_the_number_and_the_value_of_a_reference_element(elements):
    reference = {"a": torch.tensor([10.0, 11, 12]), "b": torch.tensor([13.0, 14, 15])}
    numbers = torch.tensor([number for number, _ in elements], dtype=torch.long)
    values = torch.tensor([10.0 + number if is_right else 0.5 for number, is_right in elements])
    wanted = {}
    for place, (number, is_right) in enumerate(elements):
        if is_right and 0 <= number < 6:
            wanted.setdefault("ab"[number // 3], []).append((place, number % 3))

    places = torch.arange(len(elements))
    assert wanted == {
        piece.reference_name: list(
            zip(piece.of_local(places).tolist(), piece.reference_index.tolist(), strict=True)
        )
        for piece in find_pieces(0, "local", values, numbers, reference)
    }
