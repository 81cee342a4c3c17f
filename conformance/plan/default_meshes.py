"""The meshes on which the library is judged beyond tp. Other ports have only the axes that one asks for."""

from collections.abc import Collection
from itertools import combinations

DEEP = "num_hidden_layers+tie_word_embeddings"

_SINGLES = ("pp=2", "pp=3", "dp=2", "fsdp=2", "fsdp=3", "cp=2", "cp=3", "tp=2,sp=1", "tp=3,sp=1")
_PAIRS = (
    *(f"{first}=2,{second}=2" for first, second in combinations(("pp", "dp", "fsdp", "cp", "tp"), 2)),
    *(f"{axis}=2,tp=2,sp=1" for axis in ("pp", "dp", "fsdp", "cp")),
)
_TRIPLES = ("pp=2,fsdp=2,tp=2", "fsdp=2,cp=2,tp=2")
CUT_IMAGES_ON_TP = ("tp=2,encoder_cp=2", "tp=4,encoder_cp=2", "tp=4,encoder_cp=4")
_WITH_EP = (
    "ep=2",
    "ep=3",
    "pp=2,fsdp=2,ep=2",
    "dp=2,fsdp=2,ep=2",
    "fsdp=4,ep=2",
    "fsdp=2,cp=2,ep=4",
    "fsdp=2,tp=2,ep=4",
    "tp=4,ep=2",
    "cp=2,tp=2,ep=4,sp=1",
)


def full_level(has_experts: bool) -> tuple[str, ...]:
    if has_experts:
        return (*_SINGLES, *_PAIRS, *_WITH_EP, *(f"{mesh},ep=4" for mesh in _TRIPLES))
    return (*_SINGLES, *_PAIRS, *_TRIPLES)


def quick_level(has_experts: bool, has_window: bool) -> tuple[tuple[str, str], ...]:
    """Each axis with the variant that is hardest for it. At cp=3 the heads don't divide, so keys go round."""
    return (
        ("pp=2", DEEP),
        ("dp=2", "base"),
        ("ep=2", "num_experts") if has_experts else ("fsdp=2", "vocab_size"),
        ("cp=2", "sequence_length"),
        ("cp=3", "use_sliding_window" if has_window else "base"),
        ("tp=2,sp=1", "sequence_length"),
    )


def without(
    axes: Collection[str], experts: str | None
) -> tuple[tuple[tuple[str, str], ...], tuple[str, ...]]:
    """The quick and the full level of a family that lacks `axes`. `experts` names its variant for ep."""
    quick = [("fsdp=2", "vocab_size"), ("pp=2", "tie_word_embeddings"), ("cp=2", "sequence_length")]
    quick += [("tp=2,sp=1", "sequence_length"), *([("ep=2", experts)] if experts else [])]

    def is_there(mesh: str) -> bool:
        return not any(f",{axis}=" in f",{mesh}" for axis in axes)

    meshes = [mesh for mesh in full_level(bool(experts)) if is_there(mesh) and mesh != "pp=3"]
    return tuple(case for case in quick if is_there(case[0])), tuple(meshes)


def tower_quick_level(has_experts: bool) -> tuple[tuple[str, str], ...]:
    return (
        ("ep=2" if has_experts else "fsdp=2", "base"),
        ("cp=2,encoder_cp=2", "base"),
        ("tp=2,sp=1,encoder_cp=2", "num_heads+spatial_merge_size"),
    )


def tower_full_level(has_experts: bool) -> tuple[str, ...]:
    quick = (mesh for mesh, _ in tower_quick_level(has_experts))
    return (*quick, *CUT_IMAGES_ON_TP, "cp=2,tp=2,encoder_cp=4", "fsdp=2,tp=2,encoder_cp=2")
