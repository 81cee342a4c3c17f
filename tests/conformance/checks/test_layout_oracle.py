import json
import os
import re
import signal
from contextlib import closing, contextmanager

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate

from conformance.plan.cases import PortSpec
from conformance.ports.hyper_parallel.layout_oracle import Draw, Sample, Slot, on_rank, pieces, sampling
from conformance.ports.hyper_parallel.layout_oracle.examples import Example, Held, Observation, Op, Spread
from conformance.ports.hyper_parallel.layout_oracle.judging import Oracle
from conformance.ports.hyper_parallel.layout_oracle.placements import placements_of, spread_of
from conformance.ports.hyper_parallel.layout_oracle.unsplit import unsplit_results
from conformance.ports.hyper_parallel.layout_oracle.verdicts import findings_in
from conformance.ports.library import LibraryPort
from conformance.ranks.pool import RankPool
from fixtures import faulty_rules
from hyper_parallel.core.shard import DistributedOp, dtensors, outputs, register_rule, ruled_functions
from hyper_parallel.core.shard.dtensors import wrap
from hyper_parallel.core.shard.ops import pending
from tests.running import ROOT

LIBRARY = PortSpec("hyper_parallel", "hyper_parallel")
RIGHT_RULES = dict(ruled_functions())

# For each planted fault: its op, and what the message must say.
FAULTS = {
    "ScatterTakesSplitIndex": ("scatter_", "output 1, as R, holds"),
    "ScatterIgnoresShapes": ("scatter_", "output 1|the rule accepts"),
    "BiasOnEveryRank": ("linear", r"output 1, as P\(sum\), holds"),
    "BiasOnceForEachAxis": ("linear", r"output 1, as P\(sum\).P\(sum\), holds"),
    "RefusesEverySplit": ("linear", "refused, though no data need move"),
    "SumForgetsPending": ("sum", "output 1, as R, holds"),
    "MeanOfMeans": ("mean", r"output 1, as P\(avg\), holds"),
    "AddsToEverySummand": ("add", r"output 1, as P\(sum\), holds"),
    "TanhTakesPendingSum": ("tanh", r"output 1, as P\(sum\), holds"),
    "NegKeepsPendingMax": ("neg", r"output 1, as P\(max\), holds"),
    "ArgmaxOfShards": ("argmax", r"output 1, as P\(max\), holds"),
    "MaxForgetsEmptyShards": ("amax", r"output 1, as P\(max\), holds 0 "),
    "ViewMovesNoData": ("view", "output 1, as S1, holds"),
    "AssignsByGlobalIndex": ("index_put_", "output 1|the rule accepts"),
    "EmbeddingForgetsPadding": ("embedding", "the gradient of tensor 2, as S0, holds"),
    "CutsThroughHeadGroups": ("scaled_dot_product_attention", "enable_gqa=True"),
    "CausalMaskOnSplitQueries": (
        "scaled_dot_product_attention",
        r"(?s)is_causal=True.*output 1, as S2, holds",
    ),
    "IgnoresAxisOrder": ("mul", r"cut in the axis order \[1, 0\]"),
    "WrongGradient": ("mul", "the gradient of tensor"),
    "RoundsToFloat32": ("exp", "output 1, as R, holds"),
    "ReducesSilently": ("sin", "the rule communicates: all_reduce"),
    "TransposeCopies": ("transpose", "output 1 shares memory with an input only unsplit"),
    "RefusesWithoutARemedy": ("softmax", "doesn't name a remedy"),
    "MaxDropsNan": ("amax", "where the unsplit op gives nan"),
    "MatrixNormAsASum": ("norm", r"(?s)linalg.norm.*output 1, as P\(sum\), holds"),
}
NEED_FOUR_RANKS = ("BiasOnceForEachAxis", "IgnoresAxisOrder", "MaxForgetsEmptyShards")


def fixture_port(name):
    return PortSpec(name, f"{ROOT}/fixtures/{name}")


def report_on(oracle, name):
    (op,) = [op for op in oracle.ops if op.name == name]
    return op, oracle.judge(op)


def swap_rules(fault):
    for function, rule in RIGHT_RULES.items():
        register_rule(rule, function, replace=True)
    getattr(faulty_rules, fault)()


@pytest.fixture(scope="module")
def faulty(launcher):
    """Ranks of their own, on which each fault takes the place of the last."""
    pools = {size: RankPool(launcher, size, timeout=20) for size in (2, 4)}

    def oracle_with(fault, draws):
        pool = pools[4 if fault in NEED_FOUR_RANKS else 2]
        oracle = Oracle(pool, LIBRARY, seed=0, draws=draws)
        pool.run(swap_rules, fault)
        return oracle

    yield oracle_with
    for pool in pools.values():
        pool.close()


@contextmanager
def oracle_for(launcher, port):
    with closing(RankPool(launcher, 2, timeout=20)) as pool:
        yield Oracle(pool, fixture_port(port), seed=0)


def test_every_rule_has_samples_and_there_are_over_120(ranks):
    oracle = Oracle(ranks(2), LIBRARY, seed=0)
    assert oracle.unjudged == []
    assert all(op.forms for op in oracle.ops)
    assert len([op for op in oracle.ops if not op.name.endswith("_")]) >= 120


def test_the_table_is_the_same_for_any_seed_and_number_of_ranks(ranks):
    reports = [report_on(Oracle(ranks(size), LIBRARY, seed=size), "linear")[1] for size in (1, 2, 3)]
    assert [report.wrong for report in reports] == [[]] * 3
    assert reports[0].verdicts == reports[1].verdicts == json.loads(json.dumps(reports[2].verdicts))
    assert set(reports[0].verdicts["F.linear(<5x3>, <2x3>, <2>)"].split("; ")) == {
        "R,R,R -> R",
        "R,S0,S0 -> S1",
        "S0,R,R -> S0",
        "S1,S1,R -> P(sum)",
        "R,P(sum),R -> P(sum)",
        "P(sum),R,R -> P(sum)",
        "R,P(avg),R -> P(avg)",
        "P(avg),R,R -> P(avg)",
    }


@pytest.mark.parametrize("name", ["view", "embedding", "addmm"])
def test_rules_hold_on_three_real_axes(ranks, name):
    _, report = report_on(Oracle(ranks(8), LIBRARY, seed=1, draws=30), name)
    assert report.wrong == []


def test_draws_reach_three_axes_reversed_orders_and_empty_shards():
    tapes = [
        bytes(torch.randint(256, (96,), generator=torch.Generator().manual_seed(n)).tolist())
        for n in range(99)
    ]
    drawn = sampling.drawn_examples(Op("mul", ("torch.mul",)), 8, tapes, seed=0)
    assert {example.mesh for example in drawn} == {(8,), (2, 4), (2, 2, 2)}
    assert any("axis order" in str(example) and example.required for example in drawn)
    assert any(0 in slot.shape for example in drawn for slot in example.sample.slots)


def test_a_needless_refusal_is_reported_and_a_missing_gradient_is_tabled(ranks):
    oracle = Oracle(ranks(2), LIBRARY, seed=0, draws=1)
    assert report_on(oracle, "neg")[1].needless == {"torch.neg(<5x3>)": "P(max); P(min)"}
    assert report_on(oracle, "sin")[1].needless == {}
    assert "S0 -> P(max) (no gradient)" in report_on(oracle, "amax")[1].verdicts["torch.amax(<5x3>)"]


def test_hypothesis_leaves_no_folder(ranks, monkeypatch, tmp_path):
    oracle = Oracle(ranks(1), LIBRARY, seed=-1)
    monkeypatch.chdir(tmp_path)
    # Hypothesis fixes its default folder at import. This variable is read at the first use.
    monkeypatch.setenv("HYPOTHESIS_STORAGE_DIRECTORY", str(tmp_path / ".hypothesis"))
    assert report_on(oracle, "abs")[1].wrong == []
    assert not list(tmp_path.iterdir())


def test_every_planted_fault_is_listed():
    assert {port.__name__ for port in faulty_rules.FaultyRulePort.__subclasses__()} == set(FAULTS)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_whatever_is_drawn(faulty, fault):
    name, problem = FAULTS[fault]
    _, report = report_on(faulty(fault, draws=1), name)
    # The one draw is the simplest, so the fixed examples found it.
    findings = [finding for _, finding in report.wrong if re.search(problem, finding.message)]
    assert findings, report.wrong[:1]
    assert (findings[0].where, bool(findings[0].ranks)) == (name, True)
    assert findings[0].kind in ("value", "structure")


def remove_the_dispatcher_s_guards():
    outputs.rounds = pending.rounds = lambda source, target: False
    outputs.wrap_as_view_of = lambda base, local, spec: wrap(local, spec)
    dtensors.PendingExtreme = Partial


def test_rounded_parts_lost_nans_and_views_that_autograd_misses_are_found(launcher):
    with closing(RankPool(launcher, 2, timeout=20)) as pool:
        oracle = Oracle(pool, LIBRARY, seed=0, draws=1)
        pool.run(remove_the_dispatcher_s_guards)
        for name, problem in {
            "linear": "under autocast.*holds",
            "add_": "cancelling as P.*holds",
            "div": "cancelling integer as P.*holds",
            "to": "cancelling integer as P.*holds",
            "amax": "then redistributed to R.*where the unsplit op gives nan",
            "narrow": "known to autograd as a view of an input only unsplit",
        }.items():
            assert re.search(problem, "\n".join(report_on(oracle, name)[1].in_short())), name


def test_a_failure_comes_with_a_shrunk_example(faulty):
    oracle = faulty("BiasOnEveryRank", draws=12)
    finding = oracle.smallest_finding(*report_on(oracle, "linear"))
    assert (finding.kind, finding.where) == ("value", "linear")
    assert re.search(r"linear\(<1x1 as \S+>, <1x1 as \S+>, <1 as \S+>\)", finding.message), finding.message


def test_a_user_s_rule_is_judged_from_its_samples(launcher):
    with oracle_for(launcher, "own_rules.py:OwnRule") as oracle:
        _, report = report_on(oracle, "center")
    assert (report.wrong, oracle.unjudged) == ([], [])
    assert report.verdicts == {"center(<3x2x5>)": "R -> R; S0 -> S0; S1 -> S1; P(sum) -> P(sum)"}
    assert report.needless == {"center(<3x2x5>)": "P(avg)"}


def test_a_user_s_wrong_rule_fails(launcher):
    with oracle_for(launcher, "own_rules.py:WrongOwnRule") as oracle:
        finding = oracle.smallest_finding(*report_on(oracle, "center"))
    assert (finding.kind, finding.where) == ("value", "center")
    assert "center(<2 as S0>)" in finding.message


def test_a_rule_without_samples_is_named(launcher):
    with oracle_for(launcher, "own_rules.py:RuleWithoutSamples") as oracle:
        assert oracle.unjudged == ["trace"]


def test_a_wrong_answer_of_torch_s_own_dispatch_is_found(ranks):
    _, report = report_on(Oracle(ranks(2), LIBRARY, seed=0, natively=True, draws=1), "fill_")
    assert any(finding.kind == "value" for _, finding in report.wrong)


def is_split(x):
    return isinstance(x, DTensor) and x.to_local().shape != x.shape


def spin(x):
    while is_split(x):
        pass
    return x.clone()


def abort(x):
    if is_split(x):
        os.kill(os.getpid(), signal.SIGKILL)
    return x.clone()


def leave_a_peer_waiting(x):
    if is_split(x) and x.device_mesh.get_rank():
        raise IndexError
    return x.redistribute(placements=[Replicate()] * x.device_mesh.ndim) if is_split(x) else x.clone()


def three_dimensions(draw):
    yield Sample(draw.tensor("abc")).without_gradients()


class StallingPort(LibraryPort):
    """Under torch's dispatch these functions run as they are, and go wrong on every split."""

    def __init__(self):
        super().__init__()
        on_rank._NATIVE_CPU_SECONDS = 1.0
        self.rule_samples = dict.fromkeys((spin, abort, leave_a_peer_waiting), three_dimensions)
        for function in self.rule_samples:
            register_rule(DistributedOp(function.__name__), function, replace=True)


def test_a_stall_or_an_abort_under_torch_s_dispatch_is_a_finding_and_the_run_goes_on(launcher):
    with closing(RankPool(launcher, 2, timeout=600)) as pool:
        oracle = Oracle(pool, PortSpec("stalling", f"{__name__}:StallingPort"), 0, natively=True, draws=1)
        for name, kind, problem in [
            ("spin", "hang", "no answer after 1 s of CPU time"),
            ("abort", "crash", "ended by SIGKILL"),
            ("leave_a_peer_waiting", "hang", "rank 1 never joined"),
        ]:
            op, report = report_on(oracle, name)
            finding = oracle.smallest_finding(op, report)
            assert (finding.kind, finding.where) == (kind, name)
            assert f"{name}(<5x3x2 as S0>)" in finding.message
            assert problem in finding.message
            assert (len(report.wrong), report.dropped > 0) == (2, True)
        assert report_on(oracle, "neg")[1].wrong == []


def test_torch_s_own_dispatch_may_communicate(ranks):
    _, report = report_on(Oracle(ranks(2), LIBRARY, seed=0, natively=True), "sin")
    assert report.wrong == []
    assert "P(sum) -> R" in report.verdicts["torch.sin(<5x3>)"]


@pytest.mark.parametrize("places", [(0, 0), (1, "sum"), ("avg", "avg"), ("max", None), (0, "min")])
def test_pieces_stand_for_the_whole(places):
    slot, spread, mesh = Slot((5, 2), "ab"), Spread.of(*places), (3, 2)
    held = [
        pieces.input_piece(slot, 0, 0, spread, mesh, at).flatten().tolist() for at in pieces.coordinates(mesh)
    ]
    shards = [
        pieces.shard_of(pieces.whole_input(slot, 0, 0), spread, mesh, at) for at in pieces.coordinates(mesh)
    ]
    for found, shard in zip(pieces.reduce_pending(held, places, mesh), shards, strict=True):
        assert found == pytest.approx(shard.flatten().tolist())
    assert held[0] != held[1] or held[0] != held[2]


def reversed_order_cuts_as_dtensor_gathers():
    whole, spread, mesh = torch.arange(7.0), Spread((0, 0), (1, 0)), init_device_mesh("cpu", (2, 2))
    local = pieces.shard_of(whole, spread, (2, 2), mesh.get_coordinate())
    tensor = DTensor.from_local(local, mesh, placements_of(spread, (2, 2)), shape=whole.shape, stride=(1,))
    assert spread_of(tensor.placements, (2, 2)) == spread
    assert tensor.full_tensor().tolist() == whole.tolist()


def test_a_reversed_order_means_what_it_means_to_dtensor(ranks):
    ranks(4).run(reversed_order_cuts_as_dtensor_gathers)


NEG = Example("neg", "torch.neg", Sample(Slot((1,), "a")), (2,), (Spread.of(None),), required=False)


def observation(output=None):
    results = unsplit_results(NEG.form, NEG.sample, 0, False)
    values = {name: each.whole.tolist() for name, each in results.items()} | (
        {"output 1": output} if output else {}
    )
    return Observation(
        tensors={k: Held((1,), Spread.of(None), "torch.float64", (1,), v) for k, v in values.items()}
    )


@pytest.mark.parametrize(
    ("second", "problem"),
    [
        (observation([7.0]), "holds 7"),
        (observation([float("nan")]), "holds nan"),
        (Observation(refusal="neg: no"), "only some ranks refuse"),
        (Observation(error="KeyError: 1"), "KeyError"),
    ],
)
def test_one_wrong_replica_is_named(second, problem):
    assert findings_in([NEG], [[observation()], [observation()]], natively=False) == [None]
    (finding,) = findings_in([NEG], [[observation()], [second]], natively=False)
    assert finding.ranks == (1,)
    assert problem in finding.message


@pytest.mark.parametrize(
    ("refusal", "lacking"),
    [
        ("input is split over 'axis0'; gather it", "the op"),
        ("neg: it is split over 'axis0'; gather it", "an argument"),
        ("neg: input is split; gather it", "a mesh axis"),
        ("neg: input is split over 'axis0'", "a remedy"),
    ],
)
def test_a_refusal_must_say_enough(refusal, lacking):
    (finding,) = findings_in([NEG], [[Observation(refusal=refusal)]] * 2, natively=False)
    assert f"doesn't name {lacking}" in finding.message


def test_a_label_keeps_its_size_and_a_bad_slot_is_refused():
    draw = Draw(2, bytes(range(0, 256, 37)))
    assert draw.tensor("aB1").shape == (*draw.tensor("Ab").shape, 1)
    with pytest.raises(ValueError, match="labels='a'"):
        Slot((2, 3), "a")
