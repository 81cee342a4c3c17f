"""Greedy tokens and each step's logits, on left-padded prompts that end at different steps."""

from functools import partial
from typing import Any

from conformance.driving import decoding
from conformance.driving.decoding import Decoded, Truth
from conformance.driving.expectations import exact_reference, remembered
from conformance.driving.trial import Trial
from conformance.families.subject import Subject


def run(trial: Trial) -> dict[str, list[str]] | None:
    subject, shards = trial.case.subject, range(trial.case.mesh.data_shards)
    names = ["prompts"] + ["one-token prompts"] * subject.variant.odd_lengths
    names += ["mixed images"] * subject.family.sees_images
    loops = {"generate": "generate"}
    if trial.port_is_library:
        loops["generate_with_own_loop"] = "hyper_parallel.generate"
    trial.build_port()
    facts = {}
    for name in names:
        truths = [
            remembered(subject, ("generation", name, shard), partial(_decode_reference, subject, name, shard))
            for shard in shards
        ]
        for method, title in loops.items():
            decoded = _judge(trial, method, truths, f"{title} on the {name} batch")
        facts[name] = [" ".join(map(str, row)) for row in decoded.tokens.tolist()]
    if decoded.logits is None:
        trial.notes.append("the port's generate returns no logits, so only its tokens were compared")
    # In a narrower dtype near-ties fall differently on each processor.
    return facts if subject.dtype == "float64" else None


def _decode_reference(subject: Subject, name: str, shard: int) -> Truth:
    arguments = decoding.prompt_arguments(subject, name, shard)
    start = arguments["input_ids"].shape[1]
    model: Any = exact_reference(subject)
    unstopped = model.generate(**arguments).sequences[:, start:]
    # Two rows end early. On every other data shard all do, while the other shards go on.
    ends = unstopped[:, 2].tolist() if shard % 2 else [int(unstopped[0, 2]), int(unstopped[-1, 5])]
    longest = set(unstopped[1].tolist()) if shard % 2 == 0 else set()
    arguments["eos_token_id"] = sorted(set(ends) - longest) or None
    tokens = model.generate(**arguments).sequences[:, start:]
    del model
    return decoding.follow(subject, arguments, tokens)


def _judge(trial: Trial, method: str, truths: list[Truth], during: str) -> Decoded:
    arguments, routings = [truth.arguments for truth in truths], [truth.routing for truth in truths]
    everywhere = trial.pool.run(decoding.decode_on_port, method, arguments, routings)
    for shard, truth in enumerate(truths):
        by_rank = {rank: everywhere[rank] for rank in trial.ranks_of_shard(shard)}
        decoding.require_logit_shapes(by_rank, truth, during)
        problems = {
            rank: found for rank, decoded in by_rank.items() if (found := _first_problem(decoded, truth))
        }
        if problems:
            raise decoding.locate_in_decoding(trial, method, truths, *decoding.parted(problems, during))
        decoding.require_same_tokens(by_rank, during)
        trial.relies_on(truth.logits)
    return everywhere[0]


def _first_problem(decoded: Decoded, truth: Truth) -> tuple[int, str] | None:
    (rows, steps), emitted = truth.tokens.shape, decoded.tokens.shape[1]
    in_step = list(range(rows))
    for step in range(steps):
        if step >= emitted:
            going_on = truth.live[in_step, step].any()
            return (
                (step, f"it stops after {step} tokens, and the reference after {steps}") if going_on else None
            )
        for row in list(in_step):
            if problem := decoding.logits_problem(decoded, truth, row, step):
                return step, problem
            scores = truth.logits.value[row, step]
            token, wanted = int(decoded.tokens[row, step]), int(truth.tokens[row, step])
            if token == wanted:
                continue
            if not truth.live[row, step]:
                return step, f"row {row} has ended, but gets token {token} and not the pad token {wanted}"
            if not 0 <= token < len(scores) or scores[wanted] - scores[token] > 2 * truth.logits.bound:
                return step, f"row {row} gets token {token}, and the reference's gets {wanted}"
            in_step.remove(row)  # at a tie
    # A port may pad on while another data shard still decodes, but not past the limit.
    is_too_long = emitted > truth.arguments["max_new_tokens"]
    if is_too_long or (decoded.tokens[in_step, steps:] != truth.arguments["pad_token_id"]).any():
        return steps, f"it goes on for {emitted} tokens, and the reference stops after {steps}"
    return None
