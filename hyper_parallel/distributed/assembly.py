"""Puts the axes together. Everything that can be refused is refused before the model is touched."""

from typing import Any

from torch import nn

from hyper_parallel.distributed.anatomy import Anatomy, anatomy_of
from hyper_parallel.distributed.data_parallel import allowing_empty_shards, shard_model
from hyper_parallel.distributed.expert_parallel.plan import ExpertPlan
from hyper_parallel.distributed.fsdp_guards import FsdpGuards
from hyper_parallel.distributed.options import Options
from hyper_parallel.distributed.parameters import check_ties, distribute_state, take_first_ranks_state
from hyper_parallel.distributed.pipeline_parallel.relay import Relay
from hyper_parallel.distributed.pipeline_parallel.stage import Stage, deal_layers
from hyper_parallel.distributed.split_logits import SplitLogits
from hyper_parallel.distributed.state import ParallelState
from hyper_parallel.distributed.tensor_parallel.plan import TensorParallelPlan
from hyper_parallel.distributed.token_split import TokenSplit, require_token_wise_layers
from hyper_parallel.distributed.topology import Topology


class Assembly:
    """A recipe fills the plans and says what the blocks are. Then `apply` splits the model."""

    def __init__(self, model: nn.Module, topology: Topology, options: Options) -> None:
        self._model, self._topology, self._options = model, topology, options
        self._sp = bool(options.sp) and topology.size("tp") > 1
        self._cuts_tokens = self._sp or topology.size("cp") > 1
        self._anatomy = None if self.is_only_tp else anatomy_of(model)
        if self._anatomy:
            self._stages = deal_layers(len(self._anatomy.layers), topology.size("pp"), options.pp_layers)
        self._data_mesh, self.tp_mesh = topology.dense_meshes()
        self.tensors = TensorParallelPlan(self.tp_mesh, self._sp) if self.tp_mesh else None
        self.experts = ExpertPlan(topology, options.ep, self._sp)
        self.attentions: list[nn.Module] = []
        # Blocks that take each token on its own, with their numbers of experts.
        self.feed_forwards: dict[nn.Module, int] = {}

    @property
    def is_only_tp(self) -> bool:
        return self._topology.size("pp", "dp", "fsdp", "cp") == 1 and not self._sp

    def apply(self, *, from_first_rank: bool) -> None:
        model, topology, anatomy = self._model, self._topology, self._anatomy
        if self._options.ep > 1 and not self.experts.dealt:
            raise NotImplementedError(f"ep={self._options.ep} deals experts, but the recipe finds none")
        stage = self._plan_stage(anatomy) if anatomy and topology.size("pp") > 1 else None
        if anatomy and self._cuts_tokens:
            self._plan_token_split(anatomy)
        uses = (self.tensors.uses if self.tensors else {}) | self.experts.uses
        check_ties(model, uses)
        if self._options.validate and self.tensors:
            self.tensors.validate(model)

        split_logits = self._split_logits()
        if from_first_rank:
            take_first_ranks_state(model, topology)
        if anatomy and stage:
            stage.drop_the_rest(anatomy)
        distribute_state(model, self.tp_mesh, uses, topology.device)
        # From the inside out: a later wrapper runs around an earlier one.
        if anatomy and self._cuts_tokens:
            split = TokenSplit(topology, sp=self._sp, ring=self._options.cp_ring)
            split.attach(anatomy.decoder, anatomy.layers[stage.layers.start if stage else 0], self.attentions)
        self.experts.attach()
        if self.tensors:
            self.tensors.attach()
        if stage:
            Relay(stage).attach()
        elif split_logits and self._cuts_tokens:
            split_logits.use_for_calls_with_labels()
        with allowing_empty_shards(model):
            self.experts.shard_further(model)
            if anatomy and self._data_mesh:
                shard_model(model, anatomy, self._data_mesh, self.experts.dealt)
        if self._data_mesh:
            FsdpGuards().attach(model)
        if stage:
            model.register_forward_pre_hook(Relay(stage).before_call, prepend=True, with_kwargs=True)
        ParallelState(topology, stage, split_logits if not stage or stage.is_last else None).attach(model)

    def _plan_stage(self, anatomy: Anatomy) -> Stage:
        router_widths = {
            index: self.feed_forwards[part]
            for index, layer in enumerate(anatomy.layers)
            for part in layer.modules()
            if self.feed_forwards.get(part)
        }
        return Stage(
            self._model, anatomy, self._topology, self._stages[self._topology.rank("pp")], router_widths
        )

    def _plan_token_split(self, anatomy: Anatomy) -> None:
        names = {module: name for name, module in self._model.named_modules()}
        require_token_wise_layers(anatomy, names, {*self.attentions, *self.feed_forwards})
        if self.tensors:
            for part in (anatomy.layers, *anatomy.after):
                self.tensors.keep_whole(part)

    def _split_logits(self) -> SplitLogits | None:
        model: Any = self._model
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
        if not isinstance(head, nn.Linear):
            return None
        return SplitLogits(
            model, head, self._topology, self.tensors.joins.get(head) if self.tensors else None
        )
