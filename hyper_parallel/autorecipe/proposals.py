"""What might be split, and how. Nothing here is proved yet."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from hyper_parallel.autorecipe.block_entries import Entry, enlarged, entry_for
from hyper_parallel.autorecipe.dependencies import find_parts
from hyper_parallel.autorecipe.replay import Replay
from hyper_parallel.autorecipe.settings import with_settings
from hyper_parallel.autorecipe.small_copy import SmallCopy, describe
from hyper_parallel.autorecipe.structure import Structure, is_within
from hyper_parallel.autorecipe.tracing import Trace
from hyper_parallel.distributed.expert_parallel.archetypes import count_experts
from hyper_parallel.distributed.tensor_parallel.linears import is_linear, output_width
from hyper_parallel.recipes.matching import for_every_layer

# Below this share of the model's matrices, a lone linear is not worth a collective of its own.
WORTH_SPLITTING = 0.01


class Entries(NamedTuple):
    small: Entry
    real: Entry


# By the twin's name.
Split = dict[str, Entries]


@dataclass
class Proposal:
    """`fallback` is for when `split` fails its proof."""

    split: Split = field(default_factory=dict)
    fallback: Split = field(default_factory=dict)


class Proposer:
    """`reasons` says for a twin why its heads or units can't be dealt."""

    def __init__(self, structure: Structure, copy: SmallCopy, trace: Trace, ranks: int) -> None:
        self._structure, self._copy, self._trace, self._ranks = structure, copy, trace, ranks
        self.reasons: dict[str, str] = {}
        self._changed = {structure.twins[name] for name in copy.unlike}
        self._names = [name for name in trace.calls if structure.twins.get(name) == name]
        self._sizes: dict[str, int] = {}
        for name in structure.modules:
            glob = for_every_layer(name)
            self._sizes[glob] = self._sizes.get(glob, 0) + structure.matrix_size(name, recurse=False)
        self._least = WORTH_SPLITTING * structure.matrix_size("")
        self._taken: set[str] = set()

    def proposals(self) -> dict[str, Proposal]:
        """By a glob for what they split."""
        found: dict[str, Proposal] = {}
        for name, proposal in (
            *self._vocabulary(),
            *self._experts(),
            *self._blocks(),
            *self._lone_matrices(),
        ):
            # Layers of several kinds stand or fall together, since one may pass its heads to another.
            joined = found.setdefault(for_every_layer(name), Proposal())
            joined.split |= proposal.split
            joined.fallback |= proposal.fallback
        return found

    def _vocabulary(self) -> Iterator[tuple[str, Proposal]]:
        model, modules = self._structure.model, self._structure.modules
        try:
            ends = [model.get_input_embeddings(), model.get_output_embeddings()]
        except NotImplementedError:
            return
        weights = [end.weight for end in ends if isinstance(end, nn.Embedding | nn.Linear)]
        for weight in dict.fromkeys(weights):  # tied ends are split together or not at all
            names = [
                name for name, module in modules.items() if weight in set(module.parameters(recurse=False))
            ]
            self._taken.update(names)
            styles = ["embedding" if isinstance(modules[name], nn.Embedding) else "head" for name in names]
            if all(
                self._is_free(name) and isinstance(modules[name], nn.Embedding | nn.Linear) for name in names
            ):
                yield (
                    names[0],
                    Proposal({name: _same(style) for name, style in zip(names, styles, strict=True)}),
                )

    def _experts(self) -> Iterator[tuple[str, Proposal]]:
        for name in self._names:
            module, owner = (self._structure.modules[each] for each in (name, name.rpartition(".")[0]))
            count = count_experts(module)
            is_another_table = isinstance(module, nn.Embedding) and count != getattr(owner, "num_experts", 0)
            if count and not is_another_table and name not in self._taken and self._is_free(name):
                self._taken.add(name)
                yield name, Proposal({name: _same("experts")})

    def _blocks(self) -> Iterator[tuple[str, Proposal]]:
        """From the last linear back, so that each block is found by its output."""
        blocks: set[str] = set()
        for output in reversed(self._names):
            if output in self._taken or not is_linear(self._structure.modules[output]):
                continue
            block, feeding = self._block_around(output)
            if not feeding or block in blocks or not self._taken.isdisjoint(feeding):
                continue
            try:
                entries = self._study(block, output, feeding)
            except Exception as error:  # the block's own code runs, on arguments that it has never had
                for name in (*feeding, output):
                    self.reasons.setdefault(name, describe(error))
                continue
            blocks.add(block)
            self._taken.update((*feeding, output))
            yield block, Proposal({block: entries}, self._columns((*feeding, output)))

    def _block_around(self, output: str) -> tuple[str, list[str]]:
        """The innermost module, up to a layer, in which other linears lead to `output`, and those."""
        layer = next((each for each in self._structure.layers() if is_within(output, each)), output)
        block = output
        while block != layer:
            block = block.rpartition(".")[0]
            if block in self._trace.calls and (feeding := self._trace.linears_before(output, block)):
                widths = {each.shape[-1] for each in self._trace.calls[block].floats() if each.ndim}
                return block, feeding if output_width(
                    self._copy.model.get_submodule(output)
                ) in widths else []
        return block, []

    def _study(self, block: str, output: str, feeding: list[str]) -> Entries:
        if changed := [name for name in self._changed if is_within(name, block)]:
            raise NotImplementedError(f"{min(changed)} is not as the model's class builds it")
        small, real, call = (
            self._copy.model.get_submodule(block),
            self._structure.modules[block],
            self._trace.calls[block],
        )
        inputs = [name for name in feeding if not self._depends_on(name, feeding, block)]
        replay = Replay(small, call, output.removeprefix(f"{block}."))
        parts = find_parts(replay, [name.removeprefix(f"{block}.") for name in inputs])
        parts = with_settings(replay, parts, self._ranks)
        whole = enlarged(parts, small, real, self._copy.factor, self._ranks)
        self._taken.update(f"{block}.{name}" for name in (*parts.rows, *parts.shared))
        entries = Entries(entry_for(parts, small, call), entry_for(whole, real, call))
        if entries.small["style"] != entries.real["style"]:
            raise NotImplementedError("the small copy has it in another form")
        return entries

    def _depends_on(self, linear: str, others: list[str], block: str) -> bool:
        earlier = [name for name in self._trace.linears_before(linear, block) if name != linear]
        return any(name in others or self._depends_on(name, others, block) for name in earlier)

    def _lone_matrices(self) -> Iterator[tuple[str, Proposal]]:
        for name, entries in self._columns(name for name in self._names if name not in self._taken).items():
            yield name, Proposal({name: entries})

    def _columns(self, names: Iterable[str]) -> Split:
        modules = self._structure.modules
        return {
            name: _same("columns")
            for name in names
            if (is_linear(modules[name]) or isinstance(modules[name], nn.Embedding))
            and self._is_free(name)
            and not any(modules[name].children())
            and self._sizes[for_every_layer(name)] >= self._least
            and output_width(modules[name]) >= self._ranks
        }

    def _is_free(self, name: str) -> bool:
        """Whether wrappers around its call see all that is done with its weights."""
        if name in self._trace.read_from_above:
            self.reasons[name] = "the model reads its weights without calling it"
        return name not in self._trace.read_from_above and not any(
            is_within(each, name) for each in self._changed
        )


def _same(style: str) -> Entries:
    return Entries({"style": style}, {"style": style})
