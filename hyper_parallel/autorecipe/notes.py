"""The one message about what an inferred recipe leaves whole."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from hyper_parallel.autorecipe.drafts import Draft
from hyper_parallel.autorecipe.proposals import WORTH_SPLITTING
from hyper_parallel.autorecipe.structure import is_within
from hyper_parallel.recipes.matching import for_every_layer

_SKIPPED = "the traced call doesn't reach it, or some calls skip it"


class UnsplitWarning(UserWarning):
    """An inferred recipe leaves a part of the model whole, or splits it in a slower way."""


@dataclass(frozen=True)
class Note:
    """`extra_bytes` is what a rank holds beyond its share. It is 0 for a part that is split all the same."""

    part: str
    what: str
    why: str
    extra_bytes: int

    def __str__(self) -> str:
        size = self.extra_bytes / 2**20
        cost = f", which costs a rank {size:,.{0 if size > 10 else 2}f} MiB more" if size else ""
        return f"{self.part or 'the model'} {self.what}{cost}: {self.why}"


def tensor_notes(draft: Draft, reasons: Mapping[str, str], axis: str, ranks: int) -> list[Note]:
    """`reasons` is by a twin, and holds for its parts too. Under ep only those with a reason count."""
    structure, split = draft.structure, _split_parts(draft)
    found: dict[tuple[str, str, str], int] = {}
    seen: set[nn.Parameter] = set()
    for name, twin in structure.twins.items():
        own = structure.modules[name].parameters(recurse=False)
        matrices = [each for each in own if each.ndim > 1 and each not in seen]
        seen.update(matrices)
        why = next((reason for outer, reason in reasons.items() if is_within(twin, outer)), None)
        skipped = next((outer for outer in draft.conditional if is_within(twin, outer)), None)
        is_shared = any(is_within(name, tower) for tower in draft.shared_towers)
        if not matrices or is_shared or (axis == "ep" and not why):
            continue
        if twin in draft.split and draft.split[twin].real["style"] == "columns":
            if why:
                found[for_every_layer(name), "is split by columns, with an all-gather of its own", why] = 0
        elif twin not in split:
            part = name if skipped is None else skipped
            was_traced = skipped is None or any(is_within(each, skipped) for each in draft.split)
            why = why or ("no style fits it" if was_traced else _SKIPPED)
            key = (for_every_layer(part), f"stays whole under {axis}", why)
            found[key] = found.get(key, 0) + sum(each.numel() * each.itemsize for each in matrices)
    least = WORTH_SPLITTING * sum(each.numel() * each.itemsize for each in seen)
    return [Note(*key, size - size // ranks) for key, size in found.items() if not size or size >= least]


def _split_parts(draft: Draft) -> set[str]:
    """With those that every rank runs for its own heads, such as a lone key head."""
    found = set()
    for block, (_, entry) in draft.split.items():
        parts = [*entry.get("rows", ()), *entry.get("shared", ()), entry.get("output")]
        names = [f"{block}.{part}" for part in parts] if entry["style"] == "sliced" else [block]
        found |= {name for name in draft.structure.modules if any(is_within(name, each) for each in names)}
        found |= {name.rpartition(".")[0] for name in names if name not in draft.structure.modules}
    return found


def sequence_notes(draft: Draft, ranks: int) -> list[Note]:
    what = (
        f"runs on all tokens under cp, which costs a rank {ranks} times its share of that part's activations"
    )
    parts = dict.fromkeys(map(for_every_layer, draft.whole_sequence))
    return [Note(part, what, "it reads earlier tokens otherwise than by attention", 0) for part in parts]


def fsdp_notes(draft: Draft, why: str, ranks: int) -> list[Note]:
    """For the lists of layers that are gathered with the model, and not a layer at a time."""
    structure = draft.structure
    sizes: dict[str, int] = {}
    for layer in structure.layers():
        if structure.twins[layer] not in draft.fsdp_units:
            size = sum(
                each.numel() * each.itemsize
                for each in structure.modules[layer].parameters()
                if each.ndim > 1
            )
            sizes[for_every_layer(layer)] = sizes.get(for_every_layer(layer), 0) + size
    what = "is gathered all at once during a call"
    return [Note(name, what, why, size - size // ranks) for name, size in sizes.items() if size]
