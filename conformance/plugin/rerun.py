"""The command that repeats one case. Node ids outside the root folder can't be pasted back."""

import os
import shlex
import string
from collections.abc import Sequence

from conformance.plan.cases import Case
from conformance.plugin import options
from conformance.plugin.settings.request import Request
from conformance.text import encodable

_PLAIN = string.ascii_letters + string.digits + "/.:=_-"
_PASSED_ON = (
    options.MODEL,
    options.SHRINK,
    options.RECIPE,
    options.CONFIG,
    options.DTYPE,
    options.SEED,
    options.TIMEOUT,
    *options.LIMITS,
    options.RULES,
    options.SNAPSHOTS,
    options.PASSING,
)


def rerun_line(request: Request, case: Case, earlier_checks: Sequence[str] = ()) -> str:
    """For the folder in which pytest was started, where the same ini file applies."""
    subject = case.subject
    is_users_model = subject.checkpoint or subject.family.shrinkage
    names_a_head = subject.family.name != subject.family.model_type
    words = (
        ["pytest", "--hp-family", subject.family.name] if names_a_head or not is_users_model else ["pytest"]
    )
    # `inventory` maps the shards, for which a later check would give up the port that has run.
    checks = ",".join(["inventory", *earlier_checks, case.check]) if earlier_checks else case.check
    words += ["--hp-variant", subject.variant.name, "--hp-mesh", str(case.mesh), "--hp-check", checks]
    if request.values(options.PORT):
        # A path from the ini file starts elsewhere, so it goes in full.
        words += ["--hp-port", case.port.as_typed if options.PORT in request.typed else case.port.target]
    for option in _PASSED_ON:
        if option != options.RECIPE or case.port.recipe:
            words += [word for value in request.typed.get(option, ()) for word in (option.flag, value)]
    words += ["--hp-strict"] * request.strict + [options.FAIL_STALE] * request.fails_stale
    if subject.family.code:
        words.append(options.TRUST_REMOTE_CODE)
    return shell_line(words)


def shell_line(words: Sequence[str]) -> str:
    return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    """Bytes that are not UTF-8 go as the shell's own escapes, so that the line can be printed and pasted."""
    if encodable(word) == word:
        return shlex.quote(word)
    escaped = (chr(byte) if chr(byte) in _PLAIN else f"\\x{byte:02x}" for byte in os.fsencode(word))
    return f"$'{''.join(escaped)}'"
