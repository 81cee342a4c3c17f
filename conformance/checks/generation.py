"""Greedy tokens and each step's logits, on left-padded prompts that end at different steps."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from conformance.compare.bounds import Expected, distance
from conformance.driving import on_rank
from conformance.driving.expectations import exact_reference, expect, remembered
from conformance.driving.trial import Trial
from conformance.families.batches import make_batch
from conformance.families.subject import Subject
from conformance.findings import Failure, name_ranks

_NEW_TOKENS = 8
_PAD = 1
# A checkpoint's own generation config must not decide what is judged.
_GREEDY = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "use_cache": True}


@dataclass
class _Decoded:
    """`sequences` holds the prompts too. `logits` is (rows, steps, vocabulary), where the port gives them."""

    sequences: Tensor
    logits: Tensor | None


@dataclass
class _Truth:
    """`live` marks the steps up to each row's end. The logits after it are undefined, and zeroed."""

    arguments: dict[str, Any]
    tokens: Tensor
    live: Tensor
    logits: Expected


def run(trial: Trial) -> dict[str, list[str]] | None:
    subject, shards = trial.case.subject, range(trial.case.mesh.data_shards)
    trial.build_port()
    loops = {"generate": "generate"}
    if trial.port_is_library:
        loops["generate_with_own_loop"] = "hyper_parallel.generate"
    facts = {}
    for name in ["prompts"] + ["mixed images"] * subject.family.sees_images:
        truths = [_truth(subject, name, shard) for shard in shards]
        for method, title in loops.items():
            by_rank = trial.pool.run(_decode_on_port, method, [truth.arguments for truth in truths])
            for shard, truth in enumerate(truths):
                decoded = {rank: by_rank[rank] for rank in trial.ranks_of_shard(shard)}
                _compare(decoded, truth, f"{title} on the {name} batch")
        facts[name] = [
            " ".join(map(str, row)) for row in by_rank[0].sequences[:, _prompt_length(truths[0]) :].tolist()
        ]
    if by_rank[0].logits is None:
        trial.notes.append("the port's generate returns no logits, so only its tokens were compared")
    # In a narrower dtype near-ties fall differently on each processor.
    return facts if subject.dtype == "float64" else None


def _prompt_length(truth: _Truth) -> int:
    return truth.arguments["input_ids"].shape[1]


def _decode_on_port(method: str, arguments_by_shard: list[dict[str, Any]]) -> _Decoded:
    built = on_rank.built()
    return _as_decoded(getattr(built.port, method)(built.model.eval(), **arguments_by_shard[built.shard]))


def _as_decoded(result: Any) -> _Decoded:
    steps = [on_rank.whole(step) for step in getattr(result, "logits", None) or ()]
    sequences = on_rank.plain_copy(on_rank.whole(getattr(result, "sequences", result)))
    return _Decoded(sequences, on_rank.plain_copy(torch.stack(steps, 1)) if steps else None)


def _truth(subject: Subject, name: str, shard: int) -> _Truth:
    return remembered(subject, ("generation", name, shard), lambda: _decode_reference(subject, name, shard))


def _decode_reference(subject: Subject, name: str, shard: int) -> _Truth:
    inputs = make_batch(subject, name, shard).inputs
    arguments = {**inputs, **_GREEDY, "max_new_tokens": _NEW_TOKENS, "pad_token_id": _PAD}
    arguments.update(output_logits=True, return_dict_in_generate=True)
    start = inputs["input_ids"].shape[1]
    model: Any = exact_reference(subject)
    unstopped = model.generate(**arguments, eos_token_id=None).sequences[:, start:]
    # Two rows end early. On every other data shard all do, while the other shards go on.
    ends = unstopped[:, 2].tolist() if shard % 2 else [int(unstopped[0, 2]), int(unstopped[-1, 5])]
    longest = set(unstopped[1].tolist()) if shard % 2 == 0 else set()
    arguments["eos_token_id"] = sorted(set(ends) - longest) or None
    tokens = model.generate(**arguments).sequences[:, start:]
    del model
    is_end = torch.isin(tokens, torch.tensor(arguments["eos_token_id"] or [])).long()
    live = is_end.cumsum(1) - is_end == 0

    def force_tokens(input_ids: Tensor, scores: Tensor) -> Tensor:
        """A rounded reference must not take another way at a near-tie."""
        return torch.full_like(scores, -torch.inf).scatter(1, tokens[:, input_ids.shape[1] - start, None], 0)

    def observe(reference: nn.Module) -> dict[str, Tensor]:
        processors = transformers.LogitsProcessorList([force_tokens])
        steps = reference.generate(**arguments, logits_processor=processors).logits  # type: ignore[operator]
        return {"logits": torch.stack(steps, 1).masked_fill(~live[..., None], 0)}

    return _Truth(arguments, tokens, live, expect(subject, observe)["logits"])


def _compare(by_rank: dict[int, _Decoded], truth: _Truth, during: str) -> None:
    prompts, start = truth.arguments["input_ids"], _prompt_length(truth)
    for rank, decoded in by_rank.items():
        if decoded.sequences.ndim != 2 or not decoded.sequences[:, :start].equal(prompts):
            raise Failure(
                "structure", "tokens", [rank], f"the result does not begin with the prompts, for {during}"
            )
        expected_shape = (len(prompts), decoded.sequences.shape[1] - start, truth.logits.value.shape[2])
        if decoded.logits is not None and decoded.logits.shape != expected_shape:
            message = f"the steps' logits have shape {tuple(decoded.logits.shape)}, not {expected_shape}"
            raise Failure("structure", "logits", [rank], f"{message}, for {during}")
    problems = {
        rank: problem for rank, decoded in by_rank.items() if (problem := _first_problem(decoded, truth))
    }
    if problems:
        step, message = min(problems.values())
        ranks = [rank for rank, problem in problems.items() if problem[0] == step]
        raise Failure(
            "value",
            f"step {step}",
            ranks,
            f"{during} parts at step {step}, on {name_ranks(ranks)}\n{message}",
        )
    first_rank, first = next(iter(by_rank.items()))
    if apart := [rank for rank, decoded in by_rank.items() if not decoded.sequences.equal(first.sequences)]:
        message = f"the tokens of {name_ranks(apart)} are not those of rank {first_rank}, for {during}"
        raise Failure("value", "tokens", [first_rank, *apart], message)


def _first_problem(decoded: _Decoded, truth: _Truth) -> tuple[int, str] | None:
    tokens, steps = decoded.sequences[:, _prompt_length(truth) :], truth.tokens.shape[1]
    expected, parted_at_a_tie = truth.logits, set()
    for step in range(steps):
        rows = [row for row in range(len(tokens)) if row not in parted_at_a_tie]
        if step >= tokens.shape[1]:
            going_on = truth.live[rows, step].any()
            return (
                (step, f"it stops after {step} tokens, and the reference after {steps}") if going_on else None
            )
        for row in rows:
            scores, token, wanted = (
                expected.value[row, step],
                int(tokens[row, step]),
                int(truth.tokens[row, step]),
            )
            live = bool(truth.live[row, step])
            if live and decoded.logits is not None:
                error = distance(decoded.logits[row, step], scores)
                if error > expected.bound:
                    return step, f"wrong logits in row {row}: {expected.describe(error)}"
            if token == wanted:
                continue
            if not live:
                return step, f"row {row} has ended, but gets token {token} and not the pad token {wanted}"
            if not 0 <= token < len(scores) or scores[wanted] - scores[token] > 2 * expected.bound:
                return step, f"row {row} gets token {token}, and the reference's gets {wanted}"
            parted_at_a_tie.add(row)
    if tokens.shape[1] > steps and not parted_at_a_tie:
        return steps, f"it goes on for {tokens.shape[1]} tokens, and the reference stops after {steps}"
    return None
