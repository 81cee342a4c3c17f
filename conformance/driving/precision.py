"""Falls back to float32 where float64 fails for reasons that are no port's fault."""

import functools
import re
from dataclasses import replace

import torch

from conformance.compare.bounds import NOT_FINITE
from conformance.driving.expectations import exact_reference
from conformance.driving.rows import Rows
from conformance.families.batches import batch_names
from conformance.families.subject import Subject
from conformance.findings import Finding


def may_be_about_float64(finding: Finding | None) -> bool:
    """A port's eager attention gives NaN there, and its float32 constants raise. A real fault comes again."""
    if finding and finding.kind == "crash":
        return bool(
            re.search(
                r" raised .*\b(nan|double|float64)\b", finding.message.partition("\n")[0], re.IGNORECASE
            )
        )
    return bool(finding and NOT_FINITE in finding.message)


def in_float32(subject: Subject) -> Subject:
    return replace(subject, dtype="float32") if subject.dtype == "float64" else subject


@functools.lru_cache(maxsize=1)
def runnable(subject: Subject) -> Subject:
    """Eager attention rounds float64's lowest number to -inf, so that left padding gives NaN."""
    if _is_finite(subject):
        return subject
    return replace(in_float32(subject), widest_dtype="float32")


@torch.no_grad()
def _is_finite(subject: Subject) -> bool:
    model, rows, names = exact_reference(subject), Rows(subject, 0, 1), batch_names(subject)
    batch = rows.batch("left-padded" if "left-padded" in names else names[0], model)
    try:
        return all(tensor.isfinite().all() for tensor in rows.results(batch, model(**batch.inputs)).values())
    except RuntimeError:  # an op with no float64 kernel, or one that meets a float32 constant
        return False
