"""Judges layout rules: each op runs on gloo ranks through its rule, and is compared with the unsplit op.

Importing this package imports no torch.
"""

from conformance.ports.hyper_parallel.layout_oracle.samples import Draw, Sample, Slot

__all__ = ["Draw", "Sample", "Slot"]
