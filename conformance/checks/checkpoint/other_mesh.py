"""A checkpoint goes to the mesh that the port names, and one from there comes back."""

from pathlib import Path

from conformance.checks.checkpoint import halving
from conformance.families.memory import require_memory
from conformance.findings import Failure, Refusal
from conformance.judge.trial import Trial
from conformance.plan.cases import Case
from conformance.plan.meshes import Mesh, parse_mesh
from conformance.ports.loading import load_port


def judge_round_trip(trial: Trial, saved: Path) -> bool:
    """`saved` is from after the first step. False if the other mesh was refused."""
    here, there = trial.case.mesh, _other_mesh(trial)
    try:
        require_memory(trial.case.subject, there.world_size)
        other = trial.on_mesh(there)
        halving.require_to_load(other, saved, 1, f"after {there} loaded what {here} saved")
    except Refusal as refusal:
        trial.notes.append(f"nothing was resumed on {there}, which was refused: {refusal}")
        return False
    with halving.new_folder() as folder:
        with halving.explained(f"while saving on {there}"):
            other.pool.run(halving.save, folder)
        other.pool.run(halving.forget)
        halving.require_to_load(trial, folder, 2, f"after {here} loaded what {there} saved")
    return True


def _other_mesh(trial: Trial) -> Mesh:
    named = trial.pool.run(_ask, trial.case)[0]
    try:
        if (mesh := parse_mesh(str(named))) == trial.case.mesh:
            raise ValueError("it is the same one")
    except ValueError as error:
        message = f"mesh_to_resume_on returned {named!r}, which is no other mesh: {error}"
        raise Failure("structure", "mesh_to_resume_on", range(trial.pool.world_size), message) from None
    return mesh


def _ask(case: Case) -> str:
    return load_port(case.port).mesh_to_resume_on(str(case.mesh))
