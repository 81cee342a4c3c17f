"""Puts the axes together. Everything that can be refused is refused before the model is touched."""

from dataclasses import asdict
from typing import Any

from torch import nn

from hyper_parallel.core.mesh import AXES
from hyper_parallel.distributed.anatomy import Anatomy, anatomy_of, require_plain_ends
from hyper_parallel.distributed.call_guard import CallGuard
from hyper_parallel.distributed.data_parallel import allowing_empty_shards, shard_model
from hyper_parallel.distributed.encoder_parallel.contracts import EncoderParallelAdapterSpec
from hyper_parallel.distributed.encoder_parallel.runtime import EncoderRuntime, bind
from hyper_parallel.distributed.encoder_parallel.whole_batches import BatchEncoder, WholeBatchAdapter
from hyper_parallel.distributed.expert_parallel.plan import ExpertPlan
from hyper_parallel.distributed.fsdp_guards import FsdpGuards
from hyper_parallel.distributed.hooks import has_any_hooks
from hyper_parallel.distributed.hub_kernels import keep_kernels_off
from hyper_parallel.distributed.optimizer_guards import guard_optimizers
from hyper_parallel.distributed.options import Options
from hyper_parallel.distributed.parameters import Uses, check_ties, distribute_state, take_first_ranks_state
from hyper_parallel.distributed.pipeline_parallel.relay import Relay
from hyper_parallel.distributed.pipeline_parallel.stage import Stage, deal_layers
from hyper_parallel.distributed.random_streams import RandomStreams, is_noisy
from hyper_parallel.distributed.split_logits import SplitLogits
from hyper_parallel.distributed.state import ParallelState
from hyper_parallel.distributed.tensor_parallel.plan import TensorParallelPlan
from hyper_parallel.distributed.token_split import TokenSplit, require_token_wise_layers
from hyper_parallel.distributed.topology import Topology


class Assembly:
    """A recipe fills the plans and says what the blocks are. Then `check` may refuse, and `apply` splits."""

    def __init__(self, model: nn.Module, topology: Topology, options: Options) -> None:
        self._model, self.topology, self.options = model, topology, options
        self.sp = bool(options.sp) and topology.size("tp") > 1
        self.cuts_tokens = self.sp or topology.size("cp") > 1
        if options.pp_layers is not None:  # now, since a mistake in it is none of the recipe's
            deal_layers(len(anatomy_of(model, ()).layers), topology.size("pp"), options.pp_layers)
        self._data_mesh, self.tp_mesh = topology.dense_meshes()
        self.tensors = TensorParallelPlan(self.tp_mesh, self.sp) if self.tp_mesh else None
        self.experts = ExpertPlan(topology, options.ep, self.sp)
        self.attentions: list[nn.Module] = []
        # Blocks that take each token on its own, with their numbers of experts.
        self.feed_forwards: dict[nn.Module, int] = {}
        self.towers: list[nn.Module] = []
        self.stage: Stage | None = None
        self._anatomy: Anatomy | None = None
        self._encoder: EncoderRuntime | None = None

    def share_towers(self, spec: EncoderParallelAdapterSpec, towers: list[nn.Module]) -> None:
        if self.topology.size("pp") > 1:
            raise NotImplementedError("pp can't place a vision tower; use the family's text model")
        self.towers, adapter = towers, bind(spec, self._model, self.options.encoder_cp)
        adapter.validate_training(asdict(self.options))
        if not isinstance(adapter, WholeBatchAdapter) and (self._data_mesh or self.sp):
            raise NotImplementedError(
                f"{type(adapter).__name__} is no WholeBatchAdapter, so its model takes only tp, without sp"
            )
        self._encoder = EncoderRuntime(adapter, self.topology, self.options.encoder_cp)
        for tower in towers if self.tensors else ():
            assert self.tensors
            self.tensors.share_work(tower)

    def refuse_cp(self, reason: str) -> None:
        if self.topology.size("cp") > 1:
            raise NotImplementedError(reason)

    def check(self, *, from_first_rank: bool) -> None:
        topology, options = self.topology, self.options
        if from_first_rank:
            self._require_values()
        for name in (name for name, weight in self._model.named_parameters() if has_any_hooks(weight)):
            raise NotImplementedError(
                f"{name} has a hook, which the parameter that replaces it would lack; "
                "register it after parallelize"
            )
        if options.encoder_cp > 1 and not self.towers:
            raise NotImplementedError(f"encoder_cp={options.encoder_cp} cuts images, but there is no tower")
        if options.ep > 1 and not self.experts.dealt:
            raise NotImplementedError(f"ep={options.ep} deals experts, but the recipe finds none")
        if topology.size("pp", "dp", "fsdp", "cp") > 1 or self.sp:
            anatomy = self._anatomy = anatomy_of(self._model, self.towers)
            stages = deal_layers(len(anatomy.layers), topology.size("pp"), options.pp_layers)
            if topology.size("pp") > 1:
                self.stage = self._plan_stage(anatomy, stages[topology.rank("pp")])
            if self.cuts_tokens:
                self._plan_token_split(anatomy)
        check_ties(self._model, self._uses)
        if options.validate and self.tensors:
            self.tensors.validate(self._model)

    def apply(self, *, from_first_rank: bool) -> None:
        model, topology, anatomy, stage = self._model, self.topology, self._anatomy, self.stage
        split_logits, adapter = self._split_logits(), self._encoder and self._encoder.adapter
        if topology.size("fsdp", "cp", "tp") > 1:
            for block in (module for module in model.modules() if any(module.children())):
                keep_kernels_off(block)
        if from_first_rank:
            take_first_ranks_state(model, topology)
        guard_optimizers(model)
        if anatomy and stage:
            stage.drop_the_rest(anatomy)
        distribute_state(model, self.tp_mesh, self._uses, topology.device)

        # From the inside out: a later wrapper runs around an earlier one.
        streams = RandomStreams(topology)
        if anatomy and self.cuts_tokens:
            cut_inputs = adapter.cut_decoder_inputs if isinstance(adapter, WholeBatchAdapter) else None
            split = TokenSplit(
                topology, streams, sp=self.sp, ring=self.options.cp_ring, cut_inputs=cut_inputs
            )
            split.attach(anatomy, anatomy.layers[stage.layers.start if stage else 0], self.attentions)
        self.experts.attach()
        if self.tensors:
            self.tensors.attach()
        batch_encoder = self._attach_encoder()
        if relay := stage and Relay(stage):
            relay.attach()
        elif split_logits and self.cuts_tokens:
            split_logits.use_for_calls_with_labels()
        bodies = self._bodies()
        if topology.mesh.size() > 1:
            self._attach_random_streams(streams, bodies)
        with allowing_empty_shards(model):
            self.experts.shard_further(model)
            if anatomy and self._data_mesh:
                shard_model(model, anatomy, self.towers, self._data_mesh, self.experts.dealt)
        if self._data_mesh:
            FsdpGuards().attach(model)
        if relay:
            model.register_forward_pre_hook(relay.before_call, prepend=True, with_kwargs=True)
        own_logits = split_logits if not stage or stage.is_last else None
        guard = CallGuard(model, topology, bodies, batch_encoder)
        ParallelState(topology, guard, stage, own_logits, batch_encoder).attach(model)

    @property
    def _uses(self) -> Uses:
        return (self.tensors.uses if self.tensors else {}) | self.experts.uses

    def _require_values(self) -> None:
        tensors = (*self._model.named_parameters(), *self._model.named_buffers())
        empty = next((name for name, tensor in tensors if tensor.is_meta), None)
        if name := next(filter(None, self.topology.gather(empty, *AXES)), None):
            raise NotImplementedError(
                f"{name} is on the meta device, and a model can't be initialised once it is split; build it "
                "on the CPU, or call hyper_parallel.from_pretrained, with which no rank holds all weights"
            )

    def _bodies(self) -> list[nn.Module]:
        """The base model and the decoder, where they are not the model itself."""
        model: Any = self._model
        found = (model.get_decoder(), model.base_model) if hasattr(model, "get_decoder") else ()
        return [body for body in dict.fromkeys(found) if body is not model]

    def _attach_random_streams(self, streams: RandomStreams, bodies: list[nn.Module]) -> None:
        sums = self.tensors.sums if self.tensors else {}
        blocks = {*sums, *self.experts.dealt, *(self.tensors.joins if self.tensors else ())}
        for module in reversed(list(self._model.modules())):
            if module in self.towers:
                streams.attach(module, ("cp", "tp"))
            elif module in blocks and not isinstance(module, nn.Linear):
                streams.attach(module, ("tp",), until=sums.get(module))
            elif is_noisy(module) or module in (self._model, *bodies, *self.attentions):
                streams.attach(module)

    def _attach_encoder(self) -> BatchEncoder | None:
        if not (runtime := self._encoder):
            return None
        runtime.adapter.route(runtime.encode)
        if not isinstance(runtime.adapter, WholeBatchAdapter):
            return None
        (encoder := BatchEncoder(self._model, runtime, runtime.adapter)).attach()
        return encoder

    def _plan_stage(self, anatomy: Anatomy, layers: range) -> Stage:
        require_plain_ends(anatomy)
        kinds = getattr(anatomy.decoder.config, "layer_types", None) or ()
        if recurrent := [kind for kind in kinds if kind == "linear_attention"]:
            raise NotImplementedError(f"pp can't keep the caches of {recurrent[0]} layers in step")
        router_widths = {
            index: self.feed_forwards[part]
            for index, layer in enumerate(anatomy.layers)
            for part in layer.modules()
            if self.feed_forwards.get(part)
        }
        return Stage(self._model, anatomy, self.topology, layers, router_widths)

    def _plan_token_split(self, anatomy: Anatomy) -> None:
        require_plain_ends(anatomy)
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
        return SplitLogits(model, head, self.topology, self.tensors.joins.get(head) if self.tensors else None)
