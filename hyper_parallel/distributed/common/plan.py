"""One model's split: what its steps tell each other, and the interface that they all have."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.distributed.common.anatomy import Anatomy, anatomy_of
from hyper_parallel.distributed.common.options import Options
from hyper_parallel.distributed.common.random_streams import RandomStreams
from hyper_parallel.distributed.common.staged_tower import StagedTowerAdapter
from hyper_parallel.distributed.common.state import ParallelState
from hyper_parallel.distributed.common.topology import Topology
from hyper_parallel.distributed.common.wrapping import Forward
from hyper_parallel.distributed.weights.parameters import Uses


class Step:
    """An axis, or work that all axes need. It runs on every mesh, and does nothing where it has no part.

    A step keeps no reference to the plan: such a cycle would keep other stages' weights in memory.
    """

    def __init__(self, plan: "SplitPlan") -> None:
        """Runs before the recipe is read, so a mistake in an option is not blamed on the recipe."""

    def check(self, plan: "SplitPlan") -> None:
        """Refuses with ValueError or NotImplementedError, or adds to the plan. Leaves the model as it is."""

    def apply(self, plan: "SplitPlan") -> None:
        """Changes the model, and refuses nothing."""


Kind = TypeVar("Kind", bound=Step)


class ExpertReplicas(NamedTuple):
    """`mesh` has the ranks with the same experts, if they are several. `all_have_some`: no rank lacks one."""

    mesh: DeviceMesh | None
    all_have_some: bool


class HeadNames(NamedTuple):
    """What a recipe's style `heads` says of a block. `counts` names the numbers of query and key heads."""

    counts: tuple[str, str]
    by_query: Sequence[str]
    by_key: Sequence[str]
    fused: Mapping[str, Sequence[str]]
    output: str
    shared: Sequence[str]


class SplitPlan:
    """A recipe says what the blocks are. Then `check` may refuse, and `apply` splits the model in place."""

    def __init__(
        self,
        model: nn.Module,
        topology: Topology,
        options: Options,
        steps: Sequence[type[Step]],
        *,
        from_first_rank: bool,
    ) -> None:
        self.model, self.topology, self.options = model, topology, options
        self.from_first_rank = from_first_rank
        self.sp = bool(options.sp) and topology.size("tp") > 1
        self.cuts_tokens = self.sp or topology.size("cp") > 1
        self.data_mesh, self.tp_mesh = topology.dense_meshes()
        self.streams = RandomStreams(topology)
        # All that the model keeps of the plan.
        self.state = ParallelState(topology)

        # From the recipe.
        self.attentions: list[nn.Module] = []
        self.headed: dict[nn.Module, HeadNames] = {}
        # Blocks that take each token on its own, with their numbers of experts.
        self.feed_forwards: dict[nn.Module, int] = {}
        self.towers: list[nn.Module] = []
        # Towers without an adapter, whose images the tp ranks share.
        self.shared_towers: list[nn.Module] = []
        self.staged_tower: StagedTowerAdapter | None = None
        # What `fully_shard` gathers on its own. None leaves that to the model's anatomy.
        self.fsdp_units: list[nn.Module] | None = None
        # Modules that some calls skip, with all their parts.
        self.conditional: list[nn.Module] = []
        # By module: those around it that read its weights without calling it, the outermost first.
        self.readers: dict[nn.Module, list[nn.Module]] = {}
        # Parts of the layers that every cp rank runs on all tokens.
        self.whole_sequence: list[nn.Module] = []
        self.loss = "causal"
        self.layer_outputs = 0

        # From each step's `check`, for any step's `apply`.
        self.uses: Uses = {}
        self.first_own_layer = 0
        self.dealt_experts: dict[nn.Module, ExpertReplicas] = {}
        # Blocks in which the tp ranks compute different parts, each with the linear that sums them, if any.
        self.tp_regions: dict[nn.Module, nn.Module | None] = {}
        self.tp_region_starts: dict[nn.Module, list[nn.Module]] = {}
        # For the decoder's inputs that join the hidden states between the layers.
        self.cut_decoder_inputs: Forward | None = None

        self._steps: dict[type[Step], Any] = {kind: kind(self) for kind in steps}

    def check(self) -> None:
        for step in self._steps.values():
            step.check(self)

    def apply(self) -> None:
        for step in self._steps.values():
            step.apply(self)

    def step(self, kind: type[Kind]) -> Kind:
        return self._steps[kind]

    @cached_property
    def anatomy(self) -> Anatomy:
        """Refuses a model of another structure, so a step that needs it asks first in `check`."""
        return anatomy_of(self.model, self.towers)

    @property
    def whole_scalars(self) -> set[tuple[nn.Module, str]]:
        """`fully_shard` takes no parameter without dimensions. These stay plain, like those added later."""
        return {
            (owner, name)
            for owner in (self.model.modules() if self.data_mesh else ())
            for name, weight in owner.named_parameters(recurse=False)
            if not weight.ndim and (owner, name) not in self.uses
        }

    @cached_property
    def bodies(self) -> list[nn.Module]:
        """The base model and the decoder, where they are not the model itself."""
        model: Any = self.model
        found = (model.get_decoder(), model.base_model) if hasattr(model, "get_decoder") else ()
        return [body for body in dict.fromkeys(found) if body is not model]
