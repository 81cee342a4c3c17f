"""Whether a reference can be judged against, and in which dtype."""

import functools
from dataclasses import replace

import torch

from conformance.families.batches import batch_names
from conformance.families.subject import SUBJECTS_CACHED, Subject
from conformance.families.usage import FLOAT32
from conformance.findings import Skip
from conformance.reference.expectations import exact_reference
from conformance.worker.rows import Rows
from conformance.worker.tensors import float_tensors


def in_float32(subject: Subject) -> Subject:
    return replace(subject, dtype="float32") if subject.dtype == "float64" else subject


def at_least_float32(subject: Subject) -> Subject:
    """A port with master weights computes in bfloat16 whatever it gets."""
    is_narrow = subject.dtype == "bfloat16" and not subject.has_master_weights
    return replace(subject, dtype="float32") if is_narrow else subject


@functools.lru_cache(SUBJECTS_CACHED)
def runnable(subject: Subject) -> Subject:
    """Eager attention rounds float64's lowest number to -inf, so that left padding gives NaN."""
    if subject.has(FLOAT32):
        subject = in_float32(subject)
    if (first := _finite_probe(subject)) is None:
        subject = replace(in_float32(subject), widest_dtype="float32")
        first = _probe(subject)
    second = _probe(subject)
    if any(not a.nan_to_num().equal(b.nan_to_num()) for a, b in zip(first, second, strict=True)):
        # The bounds would take that for rounding, and let faults pass.
        raise Skip("two runs of the reference differ: it, or its batch, draws from the global random state")
    return subject


def _finite_probe(subject: Subject) -> list[torch.Tensor] | None:
    try:
        found = _probe(subject)
    except RuntimeError:  # an op with no float64 kernel, or one that meets a float32 constant
        return None
    return found if all(tensor.isfinite().all() for tensor in found) else None


@torch.no_grad()
def _probe(subject: Subject) -> list[torch.Tensor]:
    model, rows, names = exact_reference(subject).train(), Rows(subject, 0, 1), batch_names(subject)
    batch = rows.batch("left-padded" if "left-padded" in names else names[0], model)
    output = model(**batch.inputs)
    # A NaN at a padded position reaches the gradients, even where no real position sees it.
    padding = [tensor[tensor.isnan()] for tensor in float_tensors(getattr(output, "logits", ())).values()]
    return [*rows.results(batch, output).values(), *padding]
