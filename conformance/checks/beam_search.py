"""Beam search, in which the rows of the cache must follow their beams."""

from functools import partial
from typing import Any

from conformance.families.subject import Subject
from conformance.judge import decoding
from conformance.judge.decoding import Decoded, Truth
from conformance.judge.trial import Trial
from conformance.reference.expectations import exact_reference, remembered

_OPTIONS = {"num_beams": 3, "max_new_tokens": 4}
_DURING = "beam search"


def judge(trial: Trial) -> None:
    subject = trial.case.subject
    if subject.dtype == "bfloat16":
        trial.notes.append("in bfloat16 beams often tie, so beam search was not judged")
        return
    found = [
        remembered(subject, (_DURING, shard), partial(_best_beams, subject, shard))
        for shard in range(trial.case.mesh.data_shards)
    ]
    if len(truths := [truth for truth in found if truth]) < len(found):
        trial.notes.append("the reference's own beam search fails or is wrong, so the port's was not judged")
        return
    everywhere = trial.fetch(decoding.decode_on_port, "generate", [truth.arguments for truth in truths])
    for shard, truth in enumerate(truths):
        by_rank = {rank: everywhere[rank] for rank in trial.ranks_of_shard(shard)}
        decoding.require_logit_shapes(by_rank, truth, _DURING)
        problems = {rank: problem for rank, own in by_rank.items() if (problem := _first_problem(own, truth))}
        if problems:
            raise decoding.parted(problems, _DURING)[1]


def _best_beams(subject: Subject, shard: int) -> Truth | None:
    """None unless the reference's own beams got the logits that their tokens get in a plain decoding."""
    arguments = decoding.prompt_arguments(subject, "prompts", shard) | _OPTIONS
    model: Any = exact_reference(subject)
    try:
        decoded = decoding.decoded_from(decoding.on_reference(model, arguments), arguments)
    except Exception:  # some recurrent models can't reorder their state, and each says so in its own way
        return None
    truth = decoding.follow(subject, arguments, decoded.tokens)
    return None if _first_problem(decoded, truth) else truth


def _first_problem(decoded: Decoded, truth: Truth) -> tuple[int, str] | None:
    rows, steps = truth.tokens.shape
    if decoded.tokens.shape != truth.tokens.shape:
        return 0, f"it gives {decoded.tokens.shape[1]} tokens, and the reference {steps}"
    for step in range(steps):
        for row in range(rows):
            token, wanted = int(decoded.tokens[row, step]), int(truth.tokens[row, step])
            problem = decoding.logits_problem(decoded, truth, row, step)
            if problem or token != wanted:
                what = (
                    problem or f"the best beam of row {row} has token {token}, and the reference's {wanted}"
                )
                return step, f"{what}\nthe cache may not be reordered when beams take one another's place"
    return None
