"""Greedy tokens and each step's logits, on left-padded prompts that end at different steps, in each mode."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from conformance.checks import beam_search
from conformance.families.features import BEAM_SEARCH, SINGLE_ROW_GENERATION, UNCACHED_GENERATION
from conformance.families.prompts import prompts_of, tensors_of
from conformance.families.reference import reference_config
from conformance.families.signatures import is_encoder_decoder
from conformance.families.subject import Subject
from conformance.judge import decoding
from conformance.judge.decoding import Decoded, Truth
from conformance.judge.trial import Trial
from conformance.plan.cases import Case
from conformance.ports.contract import prefix_length
from conformance.reference.expectations import exact_reference, remembered

LEAVES_THE_PORT_UNCHANGED = True
_UNCACHED, _ALONE = "without a cache", "for one row alone"
_OFFERS = {_UNCACHED: UNCACHED_GENERATION, _ALONE: SINGLE_ROW_GENERATION}


def run(trial: Trial) -> dict[str, list[str]] | None:
    subject = trial.case.subject
    names = ["prompts"] + ["one-token prompts"] * subject.variant.odd_lengths
    # Of the same shape, so that a cross-attention cache that outlives its call would fit.
    names += ["other prompts"] * is_encoder_decoder(subject)
    names += ["mixed images"] * subject.sees_images
    decoding.require_known_prompts(subject)
    trial.build_port()
    facts, loops, goes_further = {}, decoding.loops(trial), _goes_further(trial.case)
    if trial.case.is_brief:
        loops = {"generate": loops["generate"]}
    for name in names:
        calls = _by_shard(trial, name)
        for method, title in loops.items():
            decoded = _judge(trial, method, calls, f"{title} on the {name} batch")
        facts[name] = [" ".join(map(str, row)) for row in decoded.tokens.tolist()]
        for method, how in _cache_modes(trial, calls[0].arguments).items() if goes_further else ():
            _judge(trial, method, calls, f"generation {how}, on the {name} batch")
    for mode in (_UNCACHED, _ALONE) if goes_further and not subject.checkpoint else ():
        method, title = list(loops.items())[-1]
        if trial.asks_for(_OFFERS[mode]):
            with trial.unless_declined(_OFFERS[mode], f"generation {mode}"):
                _judge(trial, method, _by_shard(trial, "prompts", mode), f"{title} {mode}")
    if goes_further and not subject.checkpoint and trial.asks_for(BEAM_SEARCH):
        with trial.unless_declined(BEAM_SEARCH, "beam search"):
            beam_search.judge(trial)
    if decoded.logits is None:
        trial.notes.append("the port's generate returns no logits, so only its tokens were compared")
    # In a narrower dtype near-ties fall differently on each processor.
    return facts if subject.dtype == "float64" else None


def _goes_further(case: Case) -> bool:
    """Models and meshes that leave the cache as it is add nothing to the further modes."""
    variant, mesh = case.subject.variant, case.mesh
    if case.is_brief:
        return False
    if not variant.conditions or mesh.size("pp", "cp") > 1:
        return True
    has_a_window = any("window" in each for each in variant.conditions) and not variant.about_sizes
    return has_a_window or (mesh.data_shards > 1 and not variant.merges)


def _cache_modes(trial: Trial, arguments: dict[str, Any]) -> dict[str, str]:
    """Those that the port has. Each must give what the whole prompt does with a plain cache."""
    if is_encoder_decoder(trial.case.subject):  # which has no prompt to cut
        return {}
    config = reference_config(trial.case.subject).get_text_config()
    has_cp = trial.case.mesh.size("cp") > 1
    modes = {"generate_with_a_sharded_cache": "with a context-parallel cache"} if has_cp else {}
    if prefix_length(arguments) > 0 and not getattr(config, "use_bidirectional_attention", False):
        modes["generate_after_a_prefix"] = "after a prefix"
        if has_cp:
            modes["generate_after_a_sharded_prefix"] = "after a prefix that is sharded by context"
            modes["generate_sharded_after_a_whole_prefix"] = (
                "with a context-parallel cache after a whole prefix"
            )
    return {method: how for method, how in modes.items() if method in trial.hooks}


@dataclass
class _Greedy:
    """A data shard's call, and the reference's tokens for it."""

    subject: Subject
    arguments: dict[str, Any]
    tokens: Tensor

    @cached_property
    def truth(self) -> Truth:
        return decoding.follow(self.subject, self.arguments, self.tokens)


def _by_shard(trial: Trial, name: str, mode: str = "") -> list[_Greedy]:
    subject = trial.case.subject
    return [
        remembered(
            subject, ("generation", name, mode, shard), partial(_decode_reference, subject, name, mode, shard)
        )
        for shard in range(trial.case.mesh.data_shards)
    ]


def _decode_reference(subject: Subject, name: str, mode: str, shard: int) -> _Greedy:
    arguments = decoding.prompt_arguments(subject, name, shard)
    model: Any = exact_reference(subject)

    def new_tokens() -> Tensor:
        return decoding.on_reference(model, arguments).sequences[:, prompts_of(arguments).shape[1] :]

    if mode:
        arguments |= {"use_cache": mode != _UNCACHED, "max_new_tokens": 3}
        if mode == _ALONE and "input_ids" not in arguments:
            arguments |= {key: value[:1] for key, value in tensors_of(arguments).items()}
        elif mode == _ALONE:  # without its padding
            real = arguments["attention_mask"][0].bool()
            arguments |= {key: arguments[key][:1, real] for key in ("input_ids", "attention_mask")}
    else:
        unstopped = new_tokens()
        # Two rows end early. On every other data shard all do, while the other shards go on.
        ends = unstopped[:, 2].tolist() if shard % 2 else [int(unstopped[0, 2]), int(unstopped[-1, 5])]
        longest = set(unstopped[1].tolist()) if shard % 2 == 0 else set()
        arguments["eos_token_id"] = sorted(set(ends) - longest) or None
    return _Greedy(subject, arguments, new_tokens())


def _judge(trial: Trial, method: str, calls: list[_Greedy], during: str) -> Decoded:
    truths, everywhere = trial.run_beside(
        lambda: [call.truth for call in calls],
        lambda truths: [truth.routing for truth in truths],
        decoding.decode_on_port,
        method,
        [call.arguments for call in calls],
    )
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
