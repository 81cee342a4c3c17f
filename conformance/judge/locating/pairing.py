"""Pairs the modules of a port's own tree with the reference's, by the weights that they hold."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from conformance.compare.shard_map import UNKNOWN
from conformance.judge.locating.origins import origins, ranks_of_stage
from conformance.judge.shard_maps import Holdings, held
from conformance.judge.trial import Trial
from conformance.plan.meshes import Mesh
from conformance.worker import local_state, on_rank
from conformance.worker.module_names import Names, unnamed_modules
from conformance.worker.tracing import INPUT, Point

# Sets the port's own names apart from the reference's, in a trace.
_OWN = "port:"


class Tree(NamedTuple):
    """On one rank: the reference's modules that have a counterpart in their place, and the port's others."""

    in_place: frozenset[str]
    weights: dict[str, frozenset[str]]


@dataclass(frozen=True)
class View:
    """How a traced tensor of one rank gives its piece of the reference's.

    `features` has the reference's index for each place of the last dimension. `is_fused`: some are others'.
    """

    point: Point
    features: Tensor | None
    is_fused: bool
    is_sequence_first: bool

    @property
    def module(self) -> str:
        return traced_name(self.point)

    def of(self, tensor: Tensor) -> Tensor | None:
        if self.features is not None and tensor.shape[-1:] == self.features.shape:
            if self.is_fused and (self.features != UNKNOWN).all():  # its parts lie along another dimension
                return None
            order = self.features.argsort()
            tensor = tensor.index_select(-1, order[self.features[order] != UNKNOWN])
        elif self.is_fused:
            return None
        if self.is_sequence_first:
            return tensor.transpose(0, 1) if tensor.ndim > 2 else None
        return tensor


@dataclass
class _Counterpart:
    """A module of the port. A fused one stands for the reference's at its input or its output, or at both."""

    name: str
    ranks: list[int] = field(default_factory=list)
    is_fused: bool = False
    has_input: bool = True
    has_output: bool = True


class Pairing:
    def __init__(self, holdings: Holdings, mesh: Mesh, trees: list[Tree]) -> None:
        self._holdings, self._mesh, self._trees = holdings, mesh, trees
        self._modules = dict(holdings.reference.named_modules())
        names = {parameter: name for name, parameter in holdings.reference.named_parameters()}
        self._weights = {
            name: frozenset(map(names.__getitem__, module.parameters()))
            for name, module in self._modules.items()
        }
        self._features = cache(self._find_features)
        self._counterparts: dict[str, list[_Counterpart]] = defaultdict(list)
        # For each stage, outermost first: the port's modules, and the reference's weights in each.
        self._contents: list[tuple[str, frozenset[str]]] = []
        for stage in {ranks_of_stage(mesh, rank): None for rank in range(mesh.world_size)}:
            self._pair(stage)

    @classmethod
    def of(cls, trial: Trial, holdings: Holdings) -> "Pairing":
        """Of the port that is built."""
        return cls(holdings, trial.case.mesh, trial.pool.run(_tree))

    @property
    def own_modules(self) -> frozenset[str]:
        return frozenset(each.name for own in self._counterparts.values() for each in own)

    def views(self, point: Point) -> Iterator[dict[int, View]]:
        """By rank, each way in which the port may hold the tensor. The outermost modules come first."""
        is_input = point.slot == INPUT
        for each in self._counterparts.get(point.module, ()):
            # The gradient of a fused module's input is the sum of those of its parts.
            is_a_sum = each.is_fused and is_input and point.gradient and each.has_output
            if is_a_sum or not (each.has_input if is_input else each.has_output):
                continue
            own = point._replace(module=_OWN + each.name)
            features = {rank: self._features(point.module, each.name, rank, is_input) for rank in each.ranks}
            for is_sequence_first in (False, True):
                is_fused = each.is_fused and not is_input
                yield {rank: View(own, features[rank], is_fused, is_sequence_first) for rank in each.ranks}

    def has_experts(self, module: str) -> bool:
        """A port's own experts may get their tokens sorted, and leave the routing weights to their caller."""
        return any(weight.ndim == 3 for weight in self._modules[module].parameters(recurse=False))

    def port_name(self, module: str) -> str | None:
        """Of the module that stands for the reference's, or else of the smallest that holds its weights."""
        if not self._counterparts or any(module in tree.in_place for tree in self._trees):
            return None
        if own := self._counterparts.get(module):
            return own[0].name
        wanted = self._weights.get(module)
        around = [(len(weights), name) for name, weights in self._contents if wanted and wanted <= weights]
        return f"a part of {min(around)[1]}" if around else None

    def _pair(self, stage: range) -> None:
        local: dict[str, set[str]] = defaultdict(set)
        for rank in stage:
            for name, weights in self._trees[rank].weights.items():
                local[name] |= weights
        in_place = frozenset().union(*(self._trees[rank].in_place for rank in stage))
        unpaired = {
            name: weights for name, weights in self._weights.items() if weights and name not in in_place
        }
        if not unpaired:
            return
        pieces = defaultdict(list)
        for piece in (each for own in self._holdings.pieces.values() for each in own if each.rank in stage):
            if piece.reference_name in self._weights[""]:
                pieces[piece.local_name].append(piece)
        parents = {name.rpartition(".")[0] for name in local}
        for name, local_names in local.items():
            own = [piece for local_name in local_names for piece in pieces[local_name]]
            self._contents.append((name, weights := frozenset(piece.reference_name for piece in own)))
            parts = [module for module, wanted in unpaired.items() if wanted <= weights]
            same = [module for module in parts if unpaired[module] == weights]
            if (name in parents and not same) or not all(
                held(
                    self._holdings.reference.get_parameter(each), (p for p in own if p.reference_name == each)
                ).all()
                for each in weights
            ):
                continue
            for module in same:
                self._counterparts[module].append(_Counterpart(name, list(stage)))
            if not same:
                self._pair_fused(
                    name, stage, [each for each in parts if _main_weight(self._modules[each]) is not None]
                )

    def _pair_fused(self, name: str, stage: range, parts: list[str]) -> None:
        """A norm that is fused with the layers after it keeps its input, and they their outputs."""
        norms = [each for each in parts if self._modules[each].weight.ndim == 1]
        for module in parts:
            has_input, has_output = not norms or module in norms, module not in norms
            self._counterparts[module].append(_Counterpart(name, list(stage), True, has_input, has_output))

    def _find_features(self, module: str, own: str, rank: int, is_input: bool) -> Tensor | None:
        """A converter may reorder a weight's rows, and then the features follow."""
        if (weight := _main_weight(self._modules[module])) is None:
            return None
        (name,) = (
            each for each in self._weights[module] if self._holdings.reference.get_parameter(each) is weight
        )
        stage, inside = ranks_of_stage(self._mesh, rank), self._trees[rank].weights.get(own, frozenset())
        holders = {each.local_name for each in self._holdings.pieces[name] if each.rank in stage} & inside
        found = origins(self._holdings, self._mesh, rank, holders.pop()) if len(holders) == 1 else None
        is_transposed = isinstance(self._modules[module], nn.Embedding | Conv1D)
        dim = int(is_input != is_transposed) % weight.ndim
        return found.along(name, weight.shape, dim) if found else None


def _main_weight(module: nn.Module) -> Tensor | None:
    weight = getattr(module, "weight", None)
    return weight if isinstance(weight, nn.Parameter) and weight.ndim in (1, 2) else None


def traced_name(point: Point) -> str:
    """The reference's name for a module in its place, or else the port's own."""
    return point.module.removeprefix(_OWN)


def names_to_trace(own_modules: frozenset[str] | None = None) -> Names:
    """On a rank: the modules in the reference's places, and these of the port's own, or else all."""
    built = on_rank.built()
    unnamed = unnamed_modules(built.model, built.names)
    wanted = {
        module: _OWN + name for module, name in unnamed.items() if own_modules is None or name in own_modules
    }
    return wanted | built.names


def _tree() -> Tree:
    built = on_rank.built()
    names = {parameter: name for name, parameter in local_state.at_rest(built.model).named_parameters()}
    weights = {
        name: frozenset(map(names.__getitem__, module.parameters()))
        for module, name in unnamed_modules(built.model, built.names).items()
    }
    return Tree(frozenset(built.names.values()), weights)
