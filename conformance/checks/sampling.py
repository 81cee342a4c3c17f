"""Sampling from another random state on each rank. Ranks that share rows must draw the same tokens."""

from typing import Any

import torch
import torch.distributed as dist

from conformance.driving import decoding
from conformance.driving.decoding import Decoded, Truth
from conformance.driving.trial import Trial
from conformance.findings import Failure

_TOP_K = 5
# At the first the top five are about equally likely, even for a confident checkpoint.
_HOT, _COLD = 20.0, 0.001
# A token this many temperatures below the best is as good as never drawn.
_OUT_OF_REACH = 30
_DURING = "sampling"


def run(trial: Trial) -> None:
    trial.build_port()
    for temperature in (_HOT, _COLD):
        _judge(trial, {"do_sample": True, "temperature": temperature, "top_k": _TOP_K, "top_p": 1.0})


def _judge(trial: Trial, options: dict[str, Any]) -> None:
    subject, shards = trial.case.subject, range(trial.case.mesh.data_shards)
    arguments = [{**decoding.prompt_arguments(subject, "prompts", shard), **options} for shard in shards]
    everywhere = trial.pool.run(_sample, arguments, subject.seed)
    for shard in shards:
        by_rank = {rank: everywhere[rank] for rank in trial.ranks_of_shard(shard)}
        decoding.require_same_tokens(by_rank, _DURING, "\neach rank draws from a random state of its own")
        tokens = next(iter(by_rank.values())).tokens
        if tokens.shape[1] != arguments[shard]["max_new_tokens"]:
            raise Failure(
                "structure",
                "tokens",
                by_rank,
                f"sampling gave {tokens.shape[1]} tokens, not the number asked for",
            )
        truth = decoding.follow(subject, arguments[shard], tokens)
        if truth.routing.choices and subject.dtype != "float64":
            trial.notes.append(
                "sampled tokens were not held against the reference, whose experts may differ at ties"
            )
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


def _sample(arguments_by_shard: list[dict[str, Any]], seed: int) -> Decoded:
    # After the build, in which a port may have set one seed for all.
    torch.manual_seed(seed * dist.get_world_size() + dist.get_rank() + 1)
    return decoding.decode_on_port("generate", arguments_by_shard, [])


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
