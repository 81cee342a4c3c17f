"""A rank's parameters and persistent buffers, under names that are the same on every mesh."""

from dataclasses import dataclass

from torch import Tensor, nn

from hyper_parallel.distributed.state import state_of


@dataclass(frozen=True)
class Weights:
    """A tied weight has the first of its names, and `aliases` maps the others to that.

    `copies` are those that this rank holds only as a pipeline's copy of another stage's.
    """

    tensors: dict[str, Tensor]
    aliases: dict[str, str]
    copies: frozenset[str]

    @property
    def originals(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.tensors.items() if name not in self.copies}


def weights_of(model: nn.Module) -> Weights:
    if not isinstance(model, nn.Module):
        raise ValueError(f"model={type(model).__name__} is no nn.Module")
    state = state_of(model)
    stage = state.stage if state and state.stage and state.stage.is_last else None
    copied = {stage.model.get_parameter(name): name for name in stage.ties.origins} if stage else {}
    names: dict[Tensor, str] = {}
    aliases = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor):
            raise NotImplementedError(f"the model's state {key} is a {type(tensor).__name__}, not a tensor")
        name = first = key.replace("_orig_mod.", "")  # which torch.compile adds
        if stage and tensor in copied:
            first = name.removesuffix(copied[tensor]) + stage.ties.origins[copied[tensor]]
        if names.setdefault(tensor, first) != name:
            aliases[name] = names[tensor]
    tensors = {name: tensor for tensor, name in names.items()}
    return Weights(tensors, aliases, frozenset(names[tensor] for tensor in copied))
