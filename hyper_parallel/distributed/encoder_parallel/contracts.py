"""What the encoder runtime and a model family tell each other. Knows no model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, nn

__all__ = [
    "EncoderAdapter",
    "EncoderFeature",
    "EncoderParallelAdapterSpec",
    "EncoderSegment",
    "EncoderWorkItem",
]


def _refuse_negative(record: object) -> None:
    for name, value in vars(record).items():
        if isinstance(value, (int, float)) and value < 0:
            raise ValueError(f"{name}={value} is negative")


@dataclass(frozen=True)
class EncoderWorkItem:
    """One image, and the decoder tokens that take its features."""

    item_id: int
    batch_index: int
    sequence_length: int
    output_rows: int
    decoder_token_start: int
    decoder_token_length: int
    payload_start: int
    payload_stop: int
    metadata: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        _refuse_negative(self)
        if self.payload_stop < self.payload_start:
            raise ValueError(f"payload_stop={self.payload_stop} is before payload_start={self.payload_start}")


@dataclass(frozen=True)
class EncoderSegment:
    """One rank's padded piece of one image, inside one packed call of the tower."""

    item: EncoderWorkItem | None
    local_start: int
    local_valid_length: int
    local_padded_length: int
    packed_offset: int

    def __post_init__(self) -> None:
        _refuse_negative(self)
        if self.local_valid_length > self.local_padded_length:
            raise ValueError(
                f"local_valid_length={self.local_valid_length} is above "
                f"local_padded_length={self.local_padded_length}"
            )

    @property
    def is_dummy(self) -> bool:
        """A dummy only keeps an idle rank's collectives in step."""
        return self.item is None


EncoderFeature = tuple[EncoderWorkItem, Tensor]
Encode = Callable[[Mapping[str, Any]], list[EncoderFeature]]


class EncoderAdapter(Protocol):
    """All that the runtime sees of a model."""

    # The batch keys that carry images, the flat pixel tensor first.
    input_fields: tuple[str, ...]
    # Heads for "query", "key" and "value".
    head_counts: Mapping[str, int]
    # A segment's padded length is a multiple of this: the patches that the projector takes together.
    patch_alignment: int

    def validate_training(self, options: Mapping[str, Any]) -> None:
        """Raises for options of `parallelize` that the family cannot run."""

    def parse_images(self, batch: Mapping[str, Any]) -> list[EncoderWorkItem]:
        """The work items; none for text."""

    def cost(self, item: EncoderWorkItem) -> int:
        """The tower's work on an image, in any unit."""

    def encode_local(self, inputs: Mapping[str, Any], segments: Sequence[EncoderSegment]) -> Tensor:
        """The packed hidden rows, before the projector."""

    def project(self, hidden: Tensor, item: EncoderWorkItem | None) -> Tensor:
        """One image's feature rows. With None, an empty call that stays in the graph."""

    def route(self, encode: Encode) -> None:
        """Makes the model get its features from `encode`."""


@dataclass(frozen=True)
class EncoderParallelAdapterSpec:
    """What a family declares. `replacement_attention_type` is None where the tower keeps its own."""

    isolated_subtrees: tuple[str, ...]
    attention_pattern: str
    replacement_attention_type: type[nn.Module] | None
    bind: Callable[[nn.Module], EncoderAdapter]
