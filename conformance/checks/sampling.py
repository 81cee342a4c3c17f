"""Sampling from another random state on each rank: the same tokens, from the right distribution."""

from collections.abc import Hashable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from conformance.compare.distributions import Filters, distribution_problem
from conformance.families.features import SAMPLING_FILTERS
from conformance.families.prompts import START, prompts_of, tensors_of
from conformance.families.subject import Subject
from conformance.findings import Failure
from conformance.judge import decoding
from conformance.judge.decoding import Decoded, Truth
from conformance.judge.trial import Trial
from conformance.reference.expectations import remembered

LEAVES_THE_PORT_UNCHANGED = True
_TOP_K = 5
# At the first the top five are about equally likely, even for a confident checkpoint.
_HOT, _COLD = 20.0, 0.001
# A token this many temperatures below the best is as good as never drawn.
_OUT_OF_REACH = 30
_DURING = "sampling"
_DRAWS, _PROMPT_LENGTH = 256, 2
_FILTERS = Filters(temperature=0.6, top_k=8, top_p=0.7, repetition_penalty=1.7)


def run(trial: Trial) -> None:
    decoding.require_known_prompts(trial.case.subject)
    trial.build_port()
    for temperature in (_HOT, _COLD):
        _judge(trial, {"do_sample": True, "temperature": temperature, "top_k": _TOP_K, "top_p": 1.0})
    if trial.asks_for(SAMPLING_FILTERS):
        with trial.unless_declined(SAMPLING_FILTERS, f"sampling with {_FILTERS}"):
            _judge_distribution(trial)


def _judge(trial: Trial, options: dict[str, Any]) -> None:
    subject, shards = trial.case.subject, range(trial.case.mesh.data_shards)
    arguments = [{**decoding.prompt_arguments(subject, "prompts", shard), **options} for shard in shards]
    for shard, by_rank in enumerate(_draw(trial, "generate", arguments)):
        tokens = next(iter(by_rank.values())).tokens
        truth = _follow(subject, (shard, *options.items()), arguments[shard], tokens)
        if _may_route_otherwise(trial, truth):
            continue
        decoding.require_logit_shapes(by_rank, truth, _DURING)
        problems = {
            rank: found for rank, decoded in by_rank.items() if (found := _first_problem(decoded, truth))
        }
        if problems:
            raise decoding.parted(problems, _DURING)[1]
        if options["temperature"] == _HOT and tokens.equal(truth.logits.value.argmax(-1)):
            raise Failure(
                "value", "tokens", by_rank, "every sampled token is the greedy one: do_sample is ignored"
            )


def _judge_distribution(trial: Trial) -> None:
    """One token for many copies of one prompt."""
    subject = trial.case.subject
    one: dict[str, Any] = decoding.prompt_arguments(subject, "prompts", 0) | {"max_new_tokens": 1}
    end = slice(-_PROMPT_LENGTH if "input_ids" in one else None, None)
    one |= {name: value[1:2, end] for name, value in tensors_of(one).items()}
    truth = _follow(subject, "one prompt", one, torch.zeros(1, 1, dtype=torch.long))
    if _may_route_otherwise(trial, truth):
        return
    many = one | {name: value.repeat_interleave(_DRAWS, 0) for name, value in tensors_of(one).items()}
    if START in one:  # some strip the padding, and raise if the one token that they drew was that
        many["pad_token_id"] = int(truth.logits.value.argmin())
    many |= {"do_sample": True, "output_scores": True, **vars(_FILTERS)}
    for method, title in decoding.loops(trial).items():
        for by_rank in _draw(trial, method, [many] * trial.case.mesh.data_shards):
            for rank, decoded in by_rank.items():
                problem = distribution_problem(
                    truth.logits, prompts_of(one), _FILTERS, decoded.tokens[:, 0], decoded.first_scores
                )
                if problem:
                    message = f"{title} samples from another distribution than the reference, with {_FILTERS}"
                    raise Failure("value", "tokens", [rank], f"{message}\n{problem}")


def _follow(subject: Subject, name: Hashable, arguments: dict[str, Any], tokens: Tensor) -> Truth:
    """`name` stands for `arguments`. Many meshes draw the same tokens."""
    key = ("sampling", name, *map(tuple, tokens.tolist()))
    return remembered(subject, key, lambda: decoding.follow(subject, arguments, tokens))


def _draw(trial: Trial, method: str, arguments: list[dict[str, Any]]) -> list[dict[int, Decoded]]:
    """By data shard and rank."""
    everywhere, drawn = trial.pool.run(_sample, method, arguments, trial.case.subject.seed), []
    for shard, own in enumerate(arguments):
        drawn.append(by_rank := {rank: everywhere[rank] for rank in trial.ranks_of_shard(shard)})
        decoding.require_same_tokens(by_rank, _DURING, "\neach rank draws from a random state of its own")
        if (count := next(iter(by_rank.values())).tokens.shape[1]) != own["max_new_tokens"]:
            raise Failure(
                "structure", "tokens", by_rank, f"sampling gave {count} tokens, not the number asked for"
            )
    return drawn


def _may_route_otherwise(trial: Trial, truth: Truth) -> bool:
    if may := bool(truth.routing.choices) and trial.case.subject.dtype != "float64":
        trial.notes.append(
            "sampled tokens were not held against the reference, whose experts may differ at ties"
        )
    return may


def _sample(method: str, arguments_by_shard: list[dict[str, Any]], seed: int) -> Decoded:
    # After the build, in which a port may have set one seed for all.
    torch.manual_seed(seed * dist.get_world_size() + dist.get_rank() + 1)
    return decoding.decode_on_port(method, arguments_by_shard)


def _first_problem(decoded: Decoded, truth: Truth) -> tuple[int, str] | None:
    logits = truth.logits.value
    top, temperature = logits.topk(_TOP_K).values, truth.arguments["temperature"]
    lowest_possible = top[..., -1].maximum(top[..., 0] - _OUT_OF_REACH * temperature) - 2 * truth.logits.bound
    for step, tokens in enumerate(decoded.tokens.T.tolist()):
        for row, token in enumerate(tokens):
            if problem := decoding.logits_problem(decoded, truth, row, step):
                return step, problem
            if logits[row, step, token] < lowest_possible[row, step]:
                return step, f"row {row} gets token {token}, impossible at top_k={_TOP_K} and {temperature=}"
    return None
