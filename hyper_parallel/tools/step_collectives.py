"""The collectives of one `train_step` on one batch of text, worked out from a split model.

Left out are the few numbers by which ranks compare their batches and average the loss. Two gloo ranks, and
more with small tensors, send each other what is listed here as an all-reduce or an all-gather.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from hyper_parallel.distributed.common.plan import SplitPlan
from hyper_parallel.distributed.context_parallel.steps import ContextParallel
from hyper_parallel.distributed.expert_parallel.steps import ExpertParallel
from hyper_parallel.distributed.pipeline_parallel.stage import Stage
from hyper_parallel.distributed.tensor_parallel.steps import TensorParallel
from hyper_parallel.distributed.weights.local_view import SMALL_GRADIENT, viewed_parameters
from hyper_parallel.distributed.weights.parameters import local_part


class Collective(NamedTuple):
    """`bytes` is the size of the whole tensor that is reduced or gathered, or else of what a rank sends."""

    op: str
    over: str
    purpose: str
    bytes: int


def collectives_of_a_step(model: Any, plan: SplitPlan, rows: int, length: int) -> Iterator[Collective]:
    step = _Step(model, plan, rows, length)
    for part in (step.tensors, step.tokens, step.context, step.experts, step.weights, step.stages):
        yield from part()


class _Step:
    def __init__(self, model: Any, plan: SplitPlan, rows: int, length: int) -> None:
        self._model, self._plan, self._size = model, plan, plan.topology.size
        self._tensors = plan.step(TensorParallel).tensors
        self._dealt = plan.step(ExpertParallel).experts.dealt
        self._stage = plan.state.get(Stage)
        towers = (*plan.towers, *plan.shared_towers)
        self._present = set(model.modules()).difference(*(tower.modules() for tower in towers))
        self._config, self._itemsize = model.config.get_text_config(), model.dtype.itemsize
        self._rows, self._whole = rows, rows * length
        cuts = self._size("cp") * (self._size("tp") if plan.sp else 1)
        # The tokens that a rank has between the blocks, and within one.
        self._own = rows * -(-length // cuts)
        self._in_block = self._own * cuts // self._size("cp")
        self._is_last = self._stage is None or self._stage.is_last

    def tensors(self) -> Iterator[Collective]:
        if self._size("tp") == 1 or not (tensors := self._tensors):
            return
        for _ in self._present.intersection(tensors.look_ups):
            yield Collective("all_reduce", "tp", "the embedding", self._hidden(self._whole))
        for _ in self._present.intersection(tensors.sums):
            for op in ("all_gather", "reduce_scatter") * 2 if self._plan.sp else ("all_reduce",) * 2:
                yield Collective(op, "tp", "a block, forward and backward", self._hidden(self._in_block))
        for op, width in (each for part, each in tensors.exchanges.items() if part in self._present):
            for each in (op, "all_reduce"):
                yield Collective(each, "tp", "all heads' features", self._in_block * width * self._itemsize)
        for joined in (each for each in tensors.joins if each in self._present):
            yield Collective("all_reduce", "tp", "the input's gradient", self._hidden(self._in_block))
            if joined is self._model.get_output_embeddings():
                yield Collective("all_gather", "tp", "the loss", 3 * 4 * self._in_block * self._size("tp"))
            else:
                width = sum(tensors.joins[joined].sizes)
                yield Collective(
                    "all_gather", "tp", "a module's output", self._in_block * width * self._itemsize
                )
        partial = {
            getattr(module, name): self._gathered_bytes(getattr(module, name))
            for module, view, name in viewed_parameters(self._model)
            if view.uses[name].partial_gradient and module in self._present
        }
        small = [] if self._is_sharded else [each for each in partial if each.numel() <= SMALL_GRADIENT]
        sizes = [partial.pop(each) for each in small]
        for size in [sum(sizes)] * bool(sizes) + list(partial.values()):
            yield Collective("all_reduce", "tp", "gradients of shared weights", size)

    def tokens(self) -> Iterator[Collective]:
        for axis in ["cp"] * (self._size("cp") > 1) + ["tp"] * self._plan.sp:
            size = self._hidden(self._whole if axis == "cp" else self._in_block)
            yield from [Collective("all_gather", axis, "the sequence around the layers", size)] * 2
            if axis == "cp" and self._is_last:
                yield Collective("all_gather", axis, "the input's gradient", size)
                yield Collective("all_reduce", axis, "the loss", 4)

    def context(self) -> Iterator[Collective]:
        if (ranks := self._size("cp")) == 1:
            return
        mixers, tp = self._plan.step(ContextParallel).mixers, self._size("tp") if self._tensors else 1
        block: Any
        for block in (each for each in mixers.attentions if each in self._present):
            heads = -(-self._config.num_attention_heads // tp)
            usual = self._config.hidden_size // self._config.num_attention_heads
            size = getattr(block, "qk_head_dim", None) or getattr(block, "head_dim", usual)
            keys = -(-heads // getattr(block, "num_key_value_groups", 1))
            each = self._in_block * size * self._itemsize
            for _ in mixers.attentions[block]:
                yield Collective("all_gather", "cp", "an indexer's input", self._hidden(self._whole))
            has_extras = hasattr(block, "sinks") or getattr(block, "attn_logit_softcapping", None)
            if heads % ranks or self._plan.options.cp_ring or has_extras or mixers.attentions[block]:
                yield from [Collective("send", "cp", "keys and values round the ring", 2 * keys * each)] * (
                    3 * ranks - 2
                )
            else:
                for count in (heads + 2 * math.lcm(keys, ranks), heads) * 2:
                    yield Collective("all_to_all", "cp", "attention, forward and backward", count * each)
        for block, linear in (each for each in mixers.linear.items() if each[0] in self._present):
            widths = [getattr(block, name).out_features for name in linear.projections]
            for width in [*widths, getattr(block, linear.names.output).in_features] * 2:
                size = self._in_block * -(-width // tp) * self._itemsize
                yield Collective("all_to_all", "cp", "linear attention, forward and backward", size)

    def experts(self) -> Iterator[Collective]:
        has_copies = self._size("tp") > 1 and not self._plan.sp
        tokens, choices = -(-self._own // (self._size("tp") if has_copies else 1)), self._choices
        for experts, count in self._dealt.items():
            if experts in self._present:
                yield Collective("all_to_all", "ep", "token counts", 8 * count)
                yield from [
                    Collective("all_to_all", "ep", "tokens, there and back", self._hidden(tokens * choices))
                ] * 4
                for size in (
                    [self._hidden(self._own)] * 2 + [self._own * choices * self._itemsize]
                    if has_copies
                    else ()
                ):
                    yield Collective("all_gather", "tp", "tokens around the experts", size)

    def weights(self) -> Iterator[Collective]:
        for unit in (
            each for each in self._model.modules() if isinstance(each, FSDPModule) and each in self._present
        ):
            if not (own := list(self._weights_of(unit))):
                continue
            sizes = dict(zip(own[0].device_mesh.mesh_dim_names or (), own[0].device_mesh.shape, strict=True))
            whole = sum(map(self._gathered_bytes, set(own)))
            if sizes["fsdp"] > 1:
                yield from [Collective("all_gather", "fsdp", "weights, forward and backward", whole)] * 2
                yield Collective("reduce_scatter", "fsdp", "gradients", whole)
            if sizes.get("dp", 1) > 1:
                yield Collective("all_reduce", "dp", "gradients", whole // sizes["fsdp"])

    def stages(self) -> Iterator[Collective]:
        if stage := self._stage:
            for _ in range((not stage.is_first) + (not stage.is_last)):
                size = self._whole * stage.hidden_width * self._itemsize
                yield Collective("send", "pp", "hidden states or their gradient", size)
            names = (
                stage.ties.origins.values() if stage.is_first else stage.ties.origins if stage.is_last else ()
            )
            for name in names:
                size = local_part(self._model.get_parameter(name).detach()).nbytes
                yield from [Collective("send", "pp", "the tied embedding", size)] * (1 + stage.is_first)

    @property
    def _is_sharded(self) -> bool:
        return isinstance(self._model, FSDPModule)

    @property
    def _choices(self) -> int:
        return getattr(self._config, "num_experts_per_tok", 1)

    def _hidden(self, tokens: int) -> int:
        return tokens * self._config.hidden_size * self._itemsize

    def _weights_of(self, unit: Any) -> Iterator[DTensor]:
        for weight in unit.parameters(recurse=False):
            if isinstance(weight, DTensor) and "fsdp" in (weight.device_mesh.mesh_dim_names or ()):
                yield weight
        for child in unit.children():
            if not isinstance(child, FSDPModule) and child not in self._dealt:
                yield from self._weights_of(child)

    @staticmethod
    def _gathered_bytes(weight: Tensor) -> int:
        """With the padding of `fully_shard`, whose first rank has a full shard."""
        names = weight.device_mesh.mesh_dim_names or () if isinstance(weight, DTensor) else ()
        shards = weight.device_mesh["fsdp"].size() if isinstance(weight, DTensor) and "fsdp" in names else 1
        return local_part(weight.detach()).nbytes * shards
