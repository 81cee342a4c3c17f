import pytest
import torch

from conformance.compare.shard_map import Numbering, find_pieces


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
