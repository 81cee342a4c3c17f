"""Which experts are dealt, and over which ranks. The model is untouched until `attach`."""

from torch import nn
from torch.distributed.tensor import Shard

from hyper_parallel.core.cuts import chunk_sizes
from hyper_parallel.distributed.common.plan import ExpertReplicas
from hyper_parallel.distributed.common.topology import Topology
from hyper_parallel.distributed.expert_parallel.dispatch import Dispatch
from hyper_parallel.distributed.tensor_parallel.blocks import parameters_at
from hyper_parallel.distributed.weights.local_view import Use
from hyper_parallel.distributed.weights.parameters import Uses


class ExpertPlan:
    """Without `ep`, tp splits a mixture by dealing its experts over the tp ranks."""

    def __init__(self, topology: Topology, ep: int, sp: bool) -> None:
        self._topology, self._sp = topology, sp
        self._ranks = ep if ep > 1 else topology.size("tp")
        self.dealt: dict[nn.Module, int] = {}
        self.uses: Uses = {}

    def deal(self, experts: nn.Module, count: int) -> None:
        if self._ranks == 1:
            return
        if count % self._ranks and any(len(weight) != count for weight in experts.parameters()):
            raise NotImplementedError(
                f"{self._ranks} ranks don't divide {count} experts that share one matrix"
            )
        _, mesh = self._topology.expert_meshes(self._ranks)
        # An expert's gradient is a sum over its ep group, then a mean over the groups. Wanted is the sum
        # over tp, whose ranks send different tokens of the same rows, and the mean over all else.
        use = Use(Shard(0), mesh=mesh, gradient_scale=self._topology.size("tp") / self._ranks)
        self.dealt[experts] = count
        self.uses |= dict.fromkeys(parameters_at(experts, ""), use)

    def attach(self) -> None:
        has_copies = self._topology.size("tp") > 1 and not self._sp
        for experts, count in self.dealt.items():
            _, mesh = self._topology.expert_meshes(self._ranks)
            Dispatch(mesh, count, self._topology if has_copies else None).attach(experts)

    def replicas(self) -> dict[nn.Module, ExpertReplicas]:
        return {
            experts: ExpertReplicas(
                self._topology.expert_meshes(self._ranks)[0], all(chunk_sizes(count, self._ranks))
            )
            for experts, count in self.dealt.items()
        }
