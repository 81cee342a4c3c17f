"""A damaged checkpoint and a killed save, for a port that promises to cope with them."""

import os
import resource
import signal
from pathlib import Path

from conformance.checks.checkpoint import halving
from conformance.findings import Failure, RankDied, name_ranks
from conformance.judge.trial import Trial


def _largest_file(trial: Trial, folder: Path) -> Path:
    if files := sorted(path for path in folder.rglob("*") if path.is_file()):
        return max(files, key=lambda path: path.stat().st_size)
    raise Failure("structure", "save", range(trial.pool.world_size), "save wrote no file in its folder")


def judge_damage(trial: Trial, folder: Path) -> None:
    file = _largest_file(trial, folder)
    trial.pool.run(halving.start, trial.case)
    os.truncate(file, file.stat().st_size // 2)
    _require_refusal(trial, folder, f"a checkpoint whose {file.name} is truncated")
    file.unlink()
    _require_refusal(trial, folder, f"a checkpoint whose {file.name} is missing")
    halving.require_state(trial, 0, "after load refused a damaged checkpoint, which must change nothing")


def _require_refusal(trial: Trial, folder: Path, what: str) -> None:
    with halving.explained(f"while loading {what}"):
        raised = trial.pool.run(_load_raises, folder)
    if unaware := [rank for rank, did in enumerate(raised) if not did]:
        raise Failure(
            "structure", "load", unaware, f"load raised nothing on {name_ranks(unaware)}, for {what}"
        )


def _load_raises(folder: Path) -> bool:
    try:
        halving.load(folder)
    except BaseException:  # torch.distributed.checkpoint's is no Exception
        return True
    return False


def judge_kill(trial: Trial, folder: Path) -> None:
    """`folder` has the state after the first step, which the port is still in."""
    file = _largest_file(trial, folder)
    trial.pool.run(halving.step)
    try:
        trial.pool.run(_save_until_killed, folder, file.stat().st_size // 2)
    except Failure as failure:
        if not isinstance(failure, RankDied) or signal.SIGXFSZ not in failure.signals:
            with halving.explained("while saving over a checkpoint, with a limit on the files' size"):
                raise
    else:
        trial.pool.close()  # the limit stays on these ranks
        trial.notes.append("the second save wrote no file as large as the first did, so it was not killed")
        return
    halving.require_to_load(trial, folder, 1, "after loading a checkpoint that a killed save was to replace")


def _save_until_killed(folder: Path, size: int) -> None:
    """The system ends a rank as soon as it writes a file beyond `size`. No handler of the port's runs."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    halving.save(folder)
