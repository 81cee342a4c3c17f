"""Generation on both sides: the port decodes freely, and the reference is made to follow given tokens."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from conformance.compare.bounds import Expected, distance
from conformance.families.batches import make_batch
from conformance.families.prompts import DECODER_OPTIONS, START, decoder_options, prompts_of, tensors_of
from conformance.families.signatures import is_encoder_decoder
from conformance.families.subject import Subject
from conformance.findings import Failure, Skip, name_ranks
from conformance.judge.locating import Replay, locate_forward
from conformance.judge.trial import Trial
from conformance.ports.contract import prefix_length
from conformance.reference.expectations import exact_reference, expect
from conformance.reference.routing import Routing
from conformance.worker import on_rank
from conformance.worker.rows import malformed
from conformance.worker.tensors import on_device, plain_copy, whole

# A checkpoint's own generation config must not decide what is judged.
_PLAIN = {
    "do_sample": False,
    "num_beams": 1,
    "repetition_penalty": 1.0,
    "use_cache": True,
    "max_new_tokens": 8,
    "pad_token_id": 1,
    "eos_token_id": None,
    "output_logits": True,
    "return_dict_in_generate": True,
}


class Decoded(NamedTuple):
    """The new `tokens`, and (rows, steps, vocabulary) `logits` where the port gives them."""

    tokens: Tensor
    logits: Tensor | None
    # What the first row's first token was drawn from, where the port was asked and says.
    first_scores: Tensor | None = None


@dataclass
class Truth:
    """The reference along `tokens`. `live` marks the steps up to each row's end; later logits are zeroed."""

    arguments: dict[str, Any]
    tokens: Tensor
    live: Tensor
    logits: Expected
    routing: Routing


def loops(trial: Trial) -> dict[str, str]:
    """The port's methods that decode, and what findings call them."""
    own = {"generate_with_own_loop": "the port's own loop"} if "generate_with_own_loop" in trial.hooks else {}
    if own and is_encoder_decoder(trial.case.subject):
        trial.notes.append(
            "generate_with_own_loop continues a prompt, so an encoder-decoder ran generate only"
        )
        own = {}
    return {"generate": "generate", **own}


def prompt_arguments(subject: Subject, name: str, shard: int) -> dict[str, Any]:
    if subject.family.batch_builder:
        raise Skip("the family has batches of its own, and so no prompts")
    inputs = make_batch(subject, name, shard).inputs
    # Without a mask, `generate` would take the pad id for padding.
    if "input_ids" in inputs and "attention_mask" not in inputs:
        inputs["input_ids"] += inputs["input_ids"] == _PLAIN["pad_token_id"]
    return {**inputs, **_PLAIN, **decoder_options(subject)}


def on_reference(reference: Any, arguments: dict[str, Any]) -> Any:
    """It may compute in another dtype than the port, and not every model casts its own inputs."""
    floats = {name: each for name, each in tensors_of(arguments).items() if each.is_floating_point()}
    return reference.generate(**arguments | {name: each.to(reference.dtype) for name, each in floats.items()})


def require_known_prompts(subject: Subject) -> None:
    """A checkpoint's generation config may put a language and a task after the start token."""
    if subject.checkpoint and START in (arguments := prompt_arguments(subject, "prompts", 0)):
        result = on_reference(exact_reference(subject), arguments)
        if result.sequences.shape[1] != 1 + len(result.logits):
            raise Skip(
                "the checkpoint's generate begins with tokens of its own, so its steps can't be followed"
            )


def follow(subject: Subject, arguments: dict[str, Any], tokens: Tensor) -> Truth:
    is_end = torch.isin(tokens, torch.tensor(arguments["eos_token_id"] or [])).long()
    live = is_end.cumsum(1) - is_end == 0

    def observe(reference: Any) -> dict[str, Tensor]:
        return {"logits": _forced(arguments, tokens, reference).masked_fill(~live[..., None], 0)}

    expected = expect(subject, observe, lazily=True)
    return Truth(arguments, tokens, live, expected.tensors["logits"], expected.routing)


def decode_on_port(
    method: str, arguments_by_shard: list[dict[str, Any]], routings: list[Routing] | None = None
) -> Decoded:
    built = on_rank.built()
    arguments = on_device(arguments_by_shard[built.shard])
    built.model.eval()
    with on_rank.following(routings[built.shard] if routings else None):
        result = getattr(built.port, method)(built.model, **arguments)
    return decoded_from(result, arguments)


def decoded_from(result: Any, arguments: dict[str, Any]) -> Decoded:
    """Of a beam search, the logits are those that the best beams got."""
    prompts, sequences = prompts_of(arguments), whole(getattr(result, "sequences", result))
    if (
        not isinstance(sequences, Tensor)
        or sequences.ndim != 2
        or not sequences[:, : prompts.shape[1]].equal(prompts)
    ):
        raise malformed("tokens", "the result of generate does not begin with the prompts")
    steps = [whole(step) for step in getattr(result, "logits", None) or ()]
    has_all_beams = steps and len(steps[0]) > len(sequences)
    if has_all_beams and (beams := getattr(result, "beam_indices", None)) is not None:
        steps = [step[beam] for step, beam in zip(steps, whole(beams).T, strict=False)]
    elif arguments.get("num_beams", 1) > 1:  # those of some beams, with no word of which one won
        steps = []
    scores = getattr(result, "scores", None)
    return Decoded(
        plain_copy(sequences[:, prompts.shape[1] :]),
        plain_copy(torch.stack(steps, 1)) if steps else None,
        plain_copy(whole(scores[0])[0]) if scores else None,
    )


def require_same_tokens(by_rank: dict[int, Decoded], during: str, hint: str = "") -> None:
    first_rank, first = next(iter(by_rank.items()))
    if apart := [rank for rank, decoded in by_rank.items() if not decoded.tokens.equal(first.tokens)]:
        message = f"the tokens of {name_ranks(apart)} are not those of rank {first_rank}, for {during}{hint}"
        raise Failure("value", "tokens", [first_rank, *apart], message)


def require_logit_shapes(by_rank: dict[int, Decoded], truth: Truth, during: str) -> None:
    for rank, decoded in by_rank.items():
        shape = (*decoded.tokens.shape, truth.logits.value.shape[2])
        # transformers records the steps that a finished rank takes only to keep others company.
        if decoded.logits is not None and decoded.logits[:, : shape[1]].shape != shape:
            message = f"the steps' logits have shape {tuple(decoded.logits.shape)}, not {shape}, for {during}"
            raise Failure("structure", "logits", [rank], message)


def logits_problem(decoded: Decoded, truth: Truth, row: int, step: int) -> str | None:
    if decoded.logits is None or not truth.live[row, step]:
        return None
    error = distance(decoded.logits[row, step], truth.logits.value[row, step])
    return (
        None if truth.logits.allows(error) else f"wrong logits in row {row}: {truth.logits.describe(error)}"
    )


def parted(problems: dict[int, tuple[int, str]], during: str) -> tuple[int, Failure]:
    """The earliest of the ranks' steps with a problem, and its finding."""
    step, problem = min(problems.values())
    ranks = [rank for rank, (own_step, _) in problems.items() if own_step == step]
    message = f"{during} parts at step {step}, on {name_ranks(ranks)}\n{problem}"
    return step, Failure("value", f"step {step}", ranks, message)


def locate_in_decoding(
    trial: Trial, method: str, truths: list[Truth], step: int, failure: Failure
) -> Failure:
    """Up to `step` both sides were fed the same tokens, so their modules can be compared."""
    rank = failure.finding.ranks[0]
    truth = truths[trial.case.mesh.data_shard(rank)]
    shortened = [{**each.arguments, "max_new_tokens": step + 1} for each in truths]
    # So that the reference's calls line up with the port's.
    chunks = {"prefill_chunk_size": prefix_length(truth.arguments)} if "prefix" in method else {}
    replay = Replay(
        functools.partial(_forced, truth.arguments, truth.tokens[:, : step + 1], **chunks),
        functools.partial(decode_on_port, method, shortened),
        rank,
    )
    return locate_forward(trial, replay, failure)


def _forced(arguments: dict[str, Any], tokens: Tensor, reference: Any, **options: Any) -> Tensor:
    start = prompts_of(arguments).shape[1]

    def force(input_ids: Tensor, scores: Tensor) -> Tensor:
        return torch.full_like(scores, -torch.inf).scatter(1, tokens[:, input_ids.shape[1] - start, None], 0)

    inputs = {name: value for name, value in arguments.items() if name in (*_PLAIN, *DECODER_OPTIONS)}
    inputs |= tensors_of(arguments) | {"logits_processor": transformers.LogitsProcessorList([force])}
    inputs.update(do_sample=False, num_beams=1, max_new_tokens=tokens.shape[1], **options)
    return torch.stack(on_reference(reference, inputs).logits, 1)
