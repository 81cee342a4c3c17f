"""Whether the ranks refused rightly, or computed the unsplit op."""

import inspect
import re
from collections.abc import Sequence

from conformance.findings import Finding, Kind, name_ranks
from conformance.ports.hyper_parallel.layout_oracle import functions
from conformance.ports.hyper_parallel.layout_oracle.examples import LEGEND, Example, Held, Observation
from conformance.ports.hyper_parallel.layout_oracle.pieces import SHARES_MEMORY
from conformance.ports.hyper_parallel.layout_oracle.unsplit import Expected, unsplit_results

# What torch calls the tensors of its functions, most of which have no signature to ask.
_TORCH_ARGUMENTS = """
    attn_mask bias condition end exponent index indices input key mask mat1 mat2 max min operands other
    others pos_weight query source src target tensor1 tensor2 tensors value values vec2 weight
"""

Problem = tuple[Kind, Sequence[int], str]


def findings_in(
    examples: Sequence[Example], by_rank: Sequence[Sequence[Observation]], natively: bool
) -> list[Finding | None]:
    """One for each example, or None where all is well."""
    problems = (_problem(example, seen, natively) for example, *seen in zip(examples, *by_rank, strict=True))
    return [
        problem and finding_for(example, problem) for example, problem in zip(examples, problems, strict=True)
    ]


def finding_for(example: Example, problem: Problem) -> Finding:
    kind, ranks, text = problem
    lines = [
        f"wrong layout rule for {example.op}, on {name_ranks(ranks)}",
        f"example: {example}{', with gradients' * example.with_gradients}"
        + ", then redistributed to R" * example.then_reduced,
        text,
        LEGEND,
    ]
    return Finding(kind, example.op, tuple(ranks), "\n".join(lines))


def _problem(example: Example, seen: Sequence[Observation], natively: bool) -> Problem | None:
    everyone = range(len(seen))
    refusals = {rank: each.refusal for rank, each in enumerate(seen) if each.refusal is not None}
    if refusals and natively:  # torch may raise as it likes; only what it returns is judged
        return None
    if len(refusals) == len(seen) and not example.required:
        lacking = _lacking_in(refusals[0], example)
        return (
            ("structure", everyone, f"the refusal doesn't name {lacking}: {refusals[0]}") if lacking else None
        )
    try:
        results = unsplit_results(example.form, example.sample, example.seed, example.with_gradients)
    except Exception as error:
        return (
            "crash",
            everyone,
            f"the sample is no valid call: unsplit, it raises {type(error).__name__}: {error}",
        )
    if errors := {rank: each.error for rank, each in enumerate(seen) if each.error is not None}:
        return "structure", list(errors), f"the rule accepts, but then: {errors[min(errors)]}"
    if refusals:
        what = "only some ranks refuse" if len(refusals) < len(seen) else "refused, though no data need move"
        return "structure", list(refusals), f"{what}: {refusals[min(refusals)]}"
    count = sum(name.startswith("output") for name in results)
    if ranks := [rank for rank in everyone if len(seen[rank].outputs) != count]:
        return "structure", ranks, f"there are {len(seen[ranks[0]].outputs)} outputs, expected {count}"
    for name, expected in results.items():
        if ranks := [rank for rank in everyone if name not in seen[rank].tensors]:
            return "structure", ranks, f"{name} is missing"
        held = [each.tensors[name] for each in seen]
        problem = _in_structure(name, expected, held, example.mesh)
        if example.sample.has_values or not name.startswith("output"):
            problem = problem or _in_values(name, expected, held, example.mesh)
        if problem := problem or (None if natively else _in_traits(name, expected, held)):
            return problem
    return None


def _lacking_in(refusal: str, example: Example) -> str | None:
    names = _TORCH_ARGUMENTS.split()
    if example.form in functions.own and inspect.isfunction(function := functions.function_of(example.form)):
        names += inspect.signature(function).parameters
    wanted = {
        "the op": re.escape(example.op),
        "an argument": rf"\b({'|'.join(names)})\b",
        "a mesh axis": r"\baxis\d\b",
        "a remedy, after a semicolon": r"; \w",
    }
    return next((part for part, pattern in wanted.items() if not re.search(pattern, refusal)), None)


def _in_structure(name: str, expected: Expected, held: list[Held], mesh: tuple[int, ...]) -> Problem | None:
    spread, whole = held[0].spread, expected.whole
    if ranks := [rank for rank, each in enumerate(held) if each.spread != spread]:
        return "structure", ranks, f"{name} is {held[ranks[0]].spread}, but {spread} on rank 0"
    if any(isinstance(place, int) and place >= whole.ndim for place in spread.places):
        return "structure", range(len(held)), f"{name} is {spread}, but has {whole.ndim} dimensions"
    problems = {}
    for rank, (each, (local_shape, _)) in enumerate(zip(held, expected.shards(spread, mesh), strict=True)):
        found, wanted = (
            (each.shape, each.local_shape, each.dtype),
            (tuple(whole.shape), local_shape, str(whole.dtype)),
        )
        if found != wanted:
            problems[rank] = f"has the shape, local shape and dtype {found}, expected {wanted}"
    return (
        ("structure", list(problems), f"{name}, as {spread}, {problems[min(problems)]}") if problems else None
    )


def _in_values(name: str, expected: Expected, held: list[Held], mesh: tuple[int, ...]) -> Problem | None:
    spread = held[0].spread
    if not (wrong := expected.differences([each.values for each in held], spread, mesh)):
        return None
    found, right = wrong[min(wrong)]
    return (
        "value",
        list(wrong),
        f"{name}, as {spread}, holds {found:.10g} where the unsplit op gives {right:.10g}",
    )


def _in_traits(name: str, expected: Expected, held: list[Held]) -> Problem | None:
    for trait in sorted(set(expected.traits).union(*(each.traits for each in held))):
        is_wanted = trait in expected.traits
        # An empty shard has no memory to share.
        judged = [rank for rank, each in enumerate(held) if each.values or trait != SHARES_MEMORY]
        if ranks := [rank for rank in judged if (trait in held[rank].traits) != is_wanted]:
            which = "only unsplit" if is_wanted else "only under the rule"
            return "structure", ranks, f"{name} {trait} {which}"
    return None
