"""Shows, by the layout rules, that what a plan declares of each region follows from the ops in it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from hyper_parallel.core.shard import LayoutError, MissingRuleError, strict_layouts
from hyper_parallel.core.shard.arguments import Args, Kwargs, map_tensors, tensors_in
from hyper_parallel.distributed.tensor_parallel.regions import Region, replicated

__all__ = ["InvalidRegionError", "validate_regions"]

Call = tuple[Args, Kwargs]
# The rules refuse these with dropout on.
_RANDOM_IN_TRAINING = ("dropout", "scaled_dot_product_attention")


class InvalidRegionError(ValueError):
    """`op` is None where no single op is at fault."""

    def __init__(self, module: str, op: str | None, problem: str) -> None:
        super().__init__(module, op, problem)
        self.module, self.op, self.problem = module, op, problem

    def __str__(self) -> str:
        return f"{self.module} fails validation: {self.problem}"


def validate_regions(model: nn.Module, regions: Sequence[Region], mesh: DeviceMesh) -> None:
    """Takes the unsplit model and leaves it as it is. All ranks raise alike.

    Raises InvalidRegionError for a wrong plan, and NotImplementedError for one that can't be judged.
    """
    error = None
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.inference_mode(False), torch.no_grad():
            calls = _record_calls(model, regions)
            for region in regions:
                _Validation(model, region, mesh).run(calls[region.block])
    except (InvalidRegionError, NotImplementedError) as found:
        error = found
    finally:
        for module, training in modes.items():
            module.training = training
    # Ranks with other shares may have found something else.
    errors: list[Exception | None] = [None] * mesh.size()
    dist.all_gather_object(errors, error, group=mesh.get_group())
    if first := next(filter(None, errors), None):
        raise error if error is not None and error.args == first.args else first


def _record_calls(model: Any, regions: Sequence[Region]) -> dict[nn.Module, list[Call]]:
    """What each region gets from a few tokens. Attention takes other ops when there is padding."""
    calls: dict[nn.Module, list[Call]] = {region.block: [] for region in regions}

    def record(block: nn.Module, args: Args, kwargs: Kwargs) -> None:
        calls[block].append(map_tensors(Tensor.clone, (args, kwargs)))

    with ExitStack() as hooks:
        for block in calls:
            hooks.enter_context(block.register_forward_pre_hook(record, with_kwargs=True, prepend=True))
        try:
            table = model.get_input_embeddings().weight
            ids = torch.arange(1, 7, device=table.device).view(2, 3) % len(table)
            for mask in (None, torch.tensor([[1, 1, 1], [1, 1, 0]], device=table.device)):
                model(input_ids=ids, attention_mask=mask, use_cache=False)
        except Exception as error:
            raise NotImplementedError(
                f"validate=True runs the model on token ids, which raised {type(error).__name__}: {error}"
            ) from error
    return calls


class _Validation:
    def __init__(self, model: nn.Module, region: Region, mesh: DeviceMesh) -> None:
        self._region, self._mesh = region, mesh
        self._names = {module: name for name, module in model.named_modules()}
        self._name = self._names[region.block]
        # The modules that have begun and not ended, the innermost last.
        self._running: list[nn.Module] = []

    def run(self, calls: Sequence[Call]) -> None:
        if not calls:
            raise NotImplementedError(f"{self._name} can't be validated: it doesn't run on token ids alone")
        for call in () if self._region.idle else calls:
            call = map_tensors(lambda each: each.to(self._mesh.device_type), call)
            if self._region.by_values:
                self._region.block.eval()
                self._on_local_tensors(call, self._from_the_whole(call))
                continue
            for training in (False, True):
                self._region.block.train(training)
                try:
                    parts = self._under_the_rules(call)
                except InvalidRegionError as error:
                    if training and error.op in _RANDOM_IN_TRAINING:
                        continue
                    raise
                if self._region.summed not in (None, self._region.block):
                    self._on_local_tensors(call, parts)

    def _under_the_rules(self, call: Call) -> list[Tensor]:
        """Returns this rank's part of what goes into each sum and comes out, then of the block's outputs."""
        region = self._region
        parts: list[Tensor] = []

        def as_if_summed(module: nn.Module, args: Any, output: DTensor) -> DTensor:
            self._expect(module, output, Partial("sum"))
            parts.extend(_local(each) for each in tensors_in((args, output)))
            return replicated(output.to_local(), self._mesh)

        def whole(tensor: Tensor) -> Tensor:
            return replicated(tensor.clone(), self._mesh) if tensor.is_floating_point() else tensor

        parameters, call = region.split_parameters(self._mesh), map_tensors(whole, call)
        with strict_layouts():
            output, *others = self._run_block(call, parameters, as_if_summed, "under the layout rules")
        self._expect(region.block, output, Replicate() if region.summed else Shard(output.ndim - 1))
        for other in others:
            self._expect(region.block, other, Shard(1) if _is_by_heads(other) else Replicate())
        return parts + [_local(each) for each in (output, *others)]

    def _from_the_whole(self, call: Call) -> list[Tensor]:
        """As `_under_the_rules`, cut from a run of the unsplit block. Only its first output counts."""
        region, parts = self._region, list[Tensor]()
        assert region.summed is not None
        weight = region.local_parameters(self._mesh)[region.summed, "weight"]

        def own_product(module: nn.Module, args: Any, output: Tensor) -> Tensor:
            parts.append(region.own_columns(args[0].to(weight.device), self._mesh))
            parts.append(torch.nn.functional.linear(parts[-1], weight))
            return parts[-1].to(output.device, copy=True)

        device = region.summed.get_parameter("weight").device
        args, kwargs = map_tensors(lambda each: each.to(device, copy=True), call)
        with region.summed.register_forward_hook(own_product, prepend=True):
            output = next(iter(tensors_in(region.block(*args, **kwargs))))
        return [*parts, output.to(weight.device)]

    def _on_local_tensors(self, call: Call, parts: list[Tensor]) -> None:
        """As the parallel model runs it: the block's own code sees the shards' sizes, not the whole ones."""
        expected = iter(parts)

        def compare(tensors: Any) -> None:
            if not all(_agree(each.detach(), next(expected, None)) for each in tensors_in(tensors)):
                problem = "on a rank's local tensors it computes something else than its part of the whole"
                raise InvalidRegionError(
                    self._name, None, f"{problem}, so its code reads a size that is split"
                )

        def compare_and_cut(module: nn.Module, args: Any, part: Tensor) -> Tensor:
            compare((args, part))  # the inputs too, since a weight of zeros would hide them
            return part.detach()

        def source(tensor: Tensor) -> Tensor:
            return tensor.clone().requires_grad_(tensor.is_floating_point())

        parameters = {key: source(each) for key, each in self._region.local_parameters(self._mesh).items()}
        call = map_tensors(source, call)
        with torch.enable_grad():
            outputs = self._run_block(
                map_tensors(Tensor.clone, call), parameters, compare_and_cut, "on a rank's local tensors"
            )
            sources = {f"{self._names[owner]}.{name}": each for (owner, name), each in parameters.items()}
            sources |= {f"its input {number + 1}": each for number, each in enumerate(tensors_in(call))}
            for output in [outputs[0], *(each for each in outputs[1:] if not _is_by_heads(each))]:
                self._check_nothing_bypasses_the_sum(output, sources)
            compare(outputs[:1] if self._region.by_values else outputs)

    def _check_nothing_bypasses_the_sum(self, output: Tensor, sources: dict[str, Tensor]) -> None:
        """The plan sums these tensors' gradients over the ranks, which is right only for split work."""
        if not output.requires_grad:
            return
        tracked = {name: each for name, each in sources.items() if each.requires_grad}
        gradients = torch.autograd.grad(
            output.sum(), list(tracked.values()), allow_unused=True, retain_graph=True
        )
        for name, gradient in zip(tracked, gradients, strict=True):
            if gradient is not None:
                problem = (
                    f"{name} is used after the ranks' parts are summed, so each rank has all of that gradient"
                )
                raise InvalidRegionError(self._name, None, f"{problem}, and the plan would add them up")

    def _run_block(
        self, call: Call, parameters: Any, at_sum: Callable[..., Tensor], how: str
    ) -> list[Tensor]:
        region = self._region
        with ExitStack() as stack:
            stack.enter_context(region.holding(parameters, self._mesh))
            for module in region.block.modules():
                stack.enter_context(module.register_forward_pre_hook(self._begin))
                stack.enter_context(module.register_forward_hook(self._end))
            if region.summed is not None:
                stack.enter_context(region.summed.register_forward_hook(at_sum, prepend=True))
            try:
                return list(tensors_in(region.block(*call[0], **call[1])))
            except InvalidRegionError:
                raise
            except Exception as error:
                raise self._explained(error, how) from error

    def _begin(self, module: nn.Module, args: Any) -> None:
        self._running.append(module)

    def _end(self, module: nn.Module, args: Any, output: Any) -> None:
        self._running.pop()

    def _explained(self, error: Exception, how: str) -> Exception:
        where = self._names[self._running[-1]] if self._running else self._name
        if isinstance(error, MissingRuleError):
            return NotImplementedError(f"{where} can't be validated: {error}")
        if isinstance(error, LayoutError):
            return InvalidRegionError(where, error.op, str(error))
        return InvalidRegionError(where, None, f"{how}, it raises {type(error).__name__}: {error}")

    def _expect(self, module: nn.Module, output: Tensor, declared: Placement) -> None:
        found = output.placements[0] if isinstance(output, DTensor) else Replicate()
        if found != declared:
            op = {nn.Linear: "linear", nn.Embedding: "embedding"}.get(type(module))
            problem = f"its output is {found!r} by the rules{f' of {op}' if op else ''}"
            raise InvalidRegionError(self._names[module], op, f"{problem}, but the recipe needs {declared!r}")


def _is_by_heads(further_output: Tensor) -> bool:
    """Attention weights stay split."""
    return further_output.ndim == 4


def _local(tensor: Tensor) -> Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).clone()


def _agree(found: Tensor, expected: Tensor | None) -> bool:
    """Both ran the same kernels on the same numbers, at most with other strides."""
    if expected is None or found.shape != expected.shape:
        return False
    if not found.is_floating_point() or not found.numel():
        return found.equal(expected)
    # transformers drops to float32 inside norms, whatever the model's dtype.
    precision = max(torch.finfo(found.dtype).eps, torch.finfo(torch.float32).eps) ** 0.5
    largest = expected.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(found, expected, rtol=0, atol=precision * largest, equal_nan=True)
