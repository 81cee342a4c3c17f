"""What a port writes to disk and reads back. Each part runs where the port has the methods for it."""

from conformance.checks import step
from conformance.checks.checkpoint import adamw, damage, folders, halving, other_mesh, promises, reading
from conformance.findings import Skip
from conformance.judge.trial import Trial

_FOR_FOLDERS = {"build_from_folder", "export_to_folder"}
_FOR_CHECKPOINTS = {"mesh_to_resume_on", "checkpoint_promises"}


def run(trial: Trial) -> None:
    """The costly parts run on a family's first variant only: no variant changes how files are handled."""
    resumes = {"save", "load"} <= trial.hooks
    if not resumes and not trial.hooks & _FOR_FOLDERS:
        raise Skip("the port has no save and load methods")
    if not resumes:
        trial.notes.append("the port has no save and load methods, so no run was resumed")
    if trial.hides_its_state or "optimizer_step" in trial.hooks:
        return _resume_only(trial, resumes)
    is_first = trial.case.subject.variant == trial.case.subject.family.variants[0]
    trains = resumes and (is_first or "mesh_to_resume_on" not in trial.hooks)
    if trains:
        step.run(trial, resume=True)
    goes_further = resumes and bool(trial.hooks & _FOR_CHECKPOINTS)
    asks = is_first and "checkpoint_promises" in trial.hooks
    promised = promises.made_in(trial) if asks else set()
    was_built = False
    if goes_further or trial.hooks & _FOR_FOLDERS:
        trial.pool.run(halving.start, trial.case)
        was_built = "build_from_folder" in trial.hooks and folders.judge_building(trial)
        trial.pool.run(halving.step, True)
        if "export_to_folder" in trial.hooks:
            folders.judge_export(trial)
    if goes_further:
        _judge_saving(trial, promised, was_resumed=trains)
    if resumes:
        adamw.judge(trial)
    if was_built and promises.READS_OWN_SHARDS in promised:
        reading.judge(trial)  # last, since it builds the port anew, and a refusal in it ends the ranks


def _resume_only(trial: Trial, resumes: bool) -> None:
    """The other parts set weights and optimizer state by hand."""
    if not resumes:
        raise Skip("the port keeps its own training state, and has no save and load methods")
    step.run(trial, resume=True)
    trial.notes.append("the port keeps its own training state, so of its files only a resumed run was judged")


def _judge_saving(trial: Trial, promised: set[str], *, was_resumed: bool) -> None:
    """One checkpoint serves all these parts, so the one that destroys it comes last."""
    with halving.new_folder() as folder:
        trial.pool.run(halving.save, folder)
        if promises.SURVIVES_A_KILL in promised:
            damage.judge_kill(trial, folder)
        travelled = "mesh_to_resume_on" in trial.hooks and other_mesh.judge_round_trip(trial, folder)
        if not travelled and not was_resumed:
            step.run(trial, resume=True)
        if promises.DETECTS_DAMAGE in promised:
            damage.judge_damage(trial, folder)
