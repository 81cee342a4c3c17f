"""What a port writes to disk and reads back. Each part runs where the port has the methods for it."""

from conformance.checks import step
from conformance.checks.checkpoint import folders, mishaps, other_mesh
from conformance.driving.trial import Trial
from conformance.findings import Skip


def run(trial: Trial) -> None:
    resumes = {"save", "load"} <= trial.hooks
    if not resumes and not trial.hooks & {"build_from_folder", "export_to_folder"}:
        raise Skip("the port has no save and load methods")
    if resumes:
        step.run(trial, resume=True)
    else:
        trial.notes.append("the port has no save and load methods, so no run was resumed")
    if "build_from_folder" in trial.hooks:
        folders.judge_building(trial)
    if "export_to_folder" in trial.hooks:
        folders.judge_export(trial)
    if resumes and "mesh_to_resume_on" in trial.hooks:
        other_mesh.judge_round_trip(trial)
    if resumes and "checkpoint_promises" in trial.hooks:
        mishaps.judge_promises(trial)
