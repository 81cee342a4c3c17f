"""What pipeline stages need to know of a model with a vision tower, which the first stage holds."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from torch import Tensor


@runtime_checkable
class StagedTowerAdapter(Protocol):
    """What a `WholeBatchAdapter` adds for pp. Features for later layers travel with the hidden states."""

    def prepare_for_stages(self) -> None:
        """Runs once on each stage."""

    def check_call(self, call: Mapping[str, Any]) -> None:
        """Raises on every stage what the model would raise only on the first."""

    def without_images(self, call: Mapping[str, Any]) -> dict[str, Any]:
        """A later stage's call. It keeps what the model computes its positions from."""

    def output_stand_in(self, rows: Sequence[int]) -> Any:
        """What `generate` gets on a later stage, for images with these numbers of feature rows."""

    def layers_fed(self, call: Mapping[str, Any]) -> int:
        """In this call, features are added after this many of the first layers."""

    def features_by_layer(self, decoder_inputs: Mapping[str, Any]) -> list[Tensor]:
        """Those features, each as `(rows, tokens, width)` with zeros for text."""

    def fed(self, decoder_inputs: dict[str, Any], features: Sequence[Tensor | None]) -> dict[str, Any]:
        """With these features in the place of its own. None is for a layer of another stage."""
