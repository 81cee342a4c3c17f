"""The meshes on which a family is judged unless the user names some. They follow from the port's axes."""

import zlib
from collections.abc import Iterable
from itertools import combinations

from conformance.families.subject import Family
from conformance.plan.meshes import AXES, Mesh, parse_mesh

Axes = frozenset[str] | None

# Heads that 2 divides don't divide here, and one rank has two neighbours.
UNEVEN_CP = "cp=3"
_SINGLES = ("pp=2", "pp=3", "dp=2", "fsdp=2", "fsdp=3", "cp=2", "cp=3", "tp=2,sp=1", "tp=3,sp=1")
_PAIRS = tuple(f"{first}=2,{second}=2" for first, second in combinations(AXES, 2))
_PAIRS_WITH_SP = tuple(f"{axis}=2,tp=2,sp=1" for axis in ("pp", "dp", "fsdp", "cp"))
_TRIPLES = ("pp=2,fsdp=2,tp=2", "fsdp=2,cp=2,tp=2")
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
_CUT_IMAGES_ON_TP = ("tp=2,encoder_cp=2", "tp=4,encoder_cp=2", "tp=4,encoder_cp=4")
_CUT_IMAGES = (
    "cp=2,encoder_cp=2",
    "tp=2,sp=1,encoder_cp=2",
    "cp=2,tp=2,encoder_cp=4",
    "fsdp=2,tp=2,encoder_cp=2",
)


def own_meshes(family: Family, axes: Axes) -> list[Mesh]:
    """The family's own, mostly tp=2 and tp=4."""
    return _within(axes, family.meshes)


def usual_meshes(family: Family, axes: Axes) -> list[Mesh]:
    """With those that the full level adds for every port."""
    return _within(axes, family.meshes + family.full_level_meshes)


def single_axis_meshes(family: Family, axes: Axes) -> list[Mesh]:
    """For the quick level: each further axis that the port declares. One with an option comes first."""
    if axes is None:
        return []
    cut = ",encoder_cp=2" if "encoder_cp" in axes and _has_a_tower(family) else ""
    experts = []
    if _has_experts(family):
        experts = _within(axes, [f"{axis}=2,ep=2" for axis in ("fsdp", "tp", "cp")])[:1]
    by_tokens = _within(axes, [f"cp=2{cut}", f"tp=2,sp=1{cut}"]) or _within(axes, [f"tp=2{cut}"])
    meshes = [*experts, *by_tokens, *_within(axes, [UNEVEN_CP, "pp=2", "fsdp=2", "dp=2"])]
    return [mesh for mesh in meshes if mesh not in own_meshes(family, axes)]


def crossed_meshes(family: Family, axes: Axes) -> list[Mesh]:
    """One mesh of two axes. Families take different ones, so that a group meets several pairs."""
    if axes is None or not (pairs := _within(axes, _PAIRS)):
        return []
    preferred = _within(axes, filter(None, [family.crossed_mesh]))
    return preferred or [pairs[zlib.crc32(family.name.encode()) % len(pairs)]]


def full_meshes(family: Family, axes: Axes) -> list[Mesh]:
    usual = usual_meshes(family, axes)
    if axes is None:
        return usual
    if family.sees_images:
        meshes = ["ep=2" if _has_experts(family) else "fsdp=2", *_CUT_IMAGES, *_CUT_IMAGES_ON_TP]
    else:
        is_deep = any(each.only_under_pp for each in family.variants)
        meshes = [mesh for mesh in (*_SINGLES, *_PAIRS, *_PAIRS_WITH_SP) if is_deep or mesh != "pp=3"]
        meshes += [*_WITH_EP, *(f"{mesh},ep=4" for mesh in _TRIPLES)] if _has_experts(family) else _TRIPLES
        meshes += _CUT_IMAGES_ON_TP if family.tower else ()
    found = list(dict.fromkeys([*usual, *_within(axes, meshes)]))
    if "encoder_cp" not in axes:  # most meshes for a tower cut images, so such a port would miss axes
        found += [mesh for mesh in single_axis_meshes(family, axes) if mesh not in found]
    return found


def _within(axes: Axes, meshes: Iterable[str]) -> list[Mesh]:
    return [mesh for mesh in map(parse_mesh, meshes) if axes is None or axes >= set(mesh.names)]


def _has_experts(family: Family) -> bool:
    return family.has_experts or any(each.name.endswith("_experts") for each in family.variants)


def _has_a_tower(family: Family) -> bool:
    return family.sees_images or bool(family.tower)
