"""A pytest plugin that runs a parallel port beside its reference and says where they differ.

Importing it imports no torch: it loads in every pytest run of its environment.
"""

from conformance.asserting import assert_conforms
from conformance.checks.layout_oracle import Draw, Sample, Slot
from conformance.families.registry import Family
from conformance.ports.contract import Port, TrainingBatch

__all__ = ["Draw", "Family", "Port", "Sample", "Slot", "TrainingBatch", "assert_conforms"]
