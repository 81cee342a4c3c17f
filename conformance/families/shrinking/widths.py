"""The sizes that stand alone: widths, ranks, the vocabulary, windows, and a tower's images."""

import re
from typing import Any

from conformance.families.discovery import sizes
from conformance.families.discovery.config_fields import Values, is_count
from conformance.families.discovery.images import SMALL_IMAGES
from conformance.families.shrinking import experts
from conformance.families.shrinking.counts import ALIGNED, counts_named, divided_alike

VOCABULARY = r"(\w+_)?vocab_size(_per_layer_input)?"
# Those that a port may split.
_WIDTH = rf"{VOCABULARY}|\w*intermediate_size\w*|{sizes.MLP_WIDTH}|{sizes.EXPERT_WIDTH}|\w+_rank"
_WINDOW = r"sliding_window(_size)?|attention_chunk_size"
# Unlike a soft cap, these do nothing to the small activations of random weights.
_HARD_LIMIT = re.compile(r"(^|_)(clip|clamp|limit)(_|$)")
_LOW_LIMIT = 1.0
_TOWER_MLP = 40
_TOWER_POSITIONS = 25


def small_widths(values: Values, is_tower: bool) -> Values:
    small: Values = {}
    widths: dict[int, int] = {}

    def narrow(name: str, value: Any, least: int) -> Any:
        """Equal widths stay equal, and others stay apart."""
        if isinstance(value, list):
            return [narrow(name, each, least) for each in value]
        if not is_count(value):
            return value
        if not re.fullmatch(_WIDTH, name):
            return min(value, least)
        while value not in widths:
            if (width := divided_alike(value, least, ALIGNED)) not in widths.values() or width == value:
                widths[value] = width
            least = width + 1
        return widths[value]

    # The vocabulary has the first choice, since one batch must hold all of it.
    for name in sorted(values, key=lambda name: (not re.fullmatch(VOCABULARY, name), name)):
        if (least := sizes.small_value(name)) and not re.fullmatch(experts.KEPT, name):
            is_tower_mlp = is_tower and re.fullmatch(sizes.MLP_WIDTH, name)
            small[name] = narrow(name, values[name], _TOWER_MLP if is_tower_mlp else least)
        elif _HARD_LIMIT.search(name) and type(values[name]) in (int, float) and values[name] > _LOW_LIMIT:
            small[name] = type(values[name])(_LOW_LIMIT)
    # A window that no sequence of the model can fill is a way to have none.
    longest = values.get("max_position_embeddings")
    for name in counts_named(values, _WINDOW):
        if longest and values[name] >= longest:
            del small[name]
    return small | _small_images(values)


def _small_images(values: Values) -> Values:
    small = {
        name: min(values[name], size)
        for pattern, size in (SMALL_IMAGES | {"num_position_embeddings": _TOWER_POSITIONS}).items()
        for name in counts_named(values, pattern)
    }
    if "patch_size" in small and counts_named(values, "window_size") and "spatial_merge_size" in values:
        small["window_size"] = 2 * values["spatial_merge_size"] * small["patch_size"]  # in pixels
    return small
