"""bfloat16, module by module, at positions in the thousands.

Over a whole model, bfloat16's errors add up until a bound catches nothing. So each module is compared with
the reference's module on the port's own inputs. A run in high precision first shows where each rank's pieces
of an activation lie, and which activations the port holds in a form of its own. Those are left out.
"""

from dataclasses import replace
from functools import partial

from conformance.checks.forward import without_gradients
from conformance.checks.precision import by_module
from conformance.checks.precision.activations import Layout
from conformance.checks.precision.calls import TracedCall
from conformance.compare.placement import placements, rough_placements
from conformance.families.batches import asked_or_unmasked, batch_names
from conformance.families.reference import build_reference
from conformance.families.subject import Subject
from conformance.findings import Skip
from conformance.judge.locating.pairing import Pairing
from conformance.judge.programs import Program, judge_program
from conformance.judge.shard_maps import build_and_map
from conformance.judge.trial import Trial
from conformance.reference.expectations import remembered
from conformance.reference.precision import at_least_float32
from conformance.worker.rows import Rows


def run(trial: Trial) -> None:
    subject, shards = trial.case.subject, trial.case.mesh.data_shards
    batch = batch_names(subject)[0] if subject.family.batch_builder else asked_or_unmasked(subject, "far")
    # A port's own step may cut the batch, and then its modules' calls are not the reference's.
    call = TracedCall(batch, trains="train_step" not in trial.hooks)
    if not call.trains:
        trial.notes.append("the port has its own train_step, so its gradients were not judged in bfloat16")
    with trial.on_subject(wide := at_least_float32(subject), "in float32"):
        holdings = build_and_map(trial)
        title = "positions in the thousands" if batch == "far" else f"the {batch} batch"
        judge_program(trial, Program(title, without_gradients, (batch,), rounds_tables=True))
        pairing = Pairing.of(trial, holdings)
        call = replace(call, own_modules=pairing.own_modules)
        # With no run in high precision, a fault at far positions would make its activations look foreign.
        placing = replace(call, batch="near") if subject.has_master_weights and batch == "far" else call
        traces = remembered(wide, (placing, shards), partial(placing.trace_reference, wide, shards))
        by_rank = trial.pool.run(placing.trace_port)
        place = rough_placements if subject.has_master_weights else placements
        layouts = [
            Layout(trace, {rank: by_rank[rank] for rank in trial.ranks_of_shard(shard)}, pairing, place)
            for shard, trace in enumerate(traces)
        ]
    if not all(layout.places for layout in layouts):
        raise Skip("none of the port's activations could be matched with the reference's")
    if any(layout.is_sparse for layout in layouts):
        trial.notes.append("few of the port's modules are the reference's, so bfloat16 had wide bounds")
    with trial.on_subject(narrow := replace(subject, dtype="bfloat16"), "in bfloat16"):
        if problem := remembered(narrow, ("problem", batch), partial(_problem_of_reference, narrow, batch)):
            raise Skip(f"the reference doesn't run in bfloat16: {problem}")
        # Some routers break ties at random, and only bfloat16 has ties.
        trial.case = replace(trial.case, shares_a_seed=True)
        trial.build_port()
        by_module.judge(trial, holdings, call, layouts, trial.pool.run(call.run_port))


def _problem_of_reference(subject: Subject, batch: str) -> str | None:
    try:
        outputs = without_gradients(build_reference(subject), Rows(subject, 0, 1), batch)
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None if all(each.isfinite().all() for each in outputs.values()) else "it gives NaN or infinity"
