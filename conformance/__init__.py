"""A pytest plugin that runs a parallel port beside its reference and says where they differ.

Importing it imports no torch: it loads in every pytest run of its environment.
"""

from conformance.asserting import assert_conforms
from conformance.families.registry import Family
from conformance.ports.contract import OptimizerSettings, Port, TrainingBatch, axis_sizes
from conformance.ports.declaration import declare
from conformance.ports.hyper_parallel.layout_oracle import Draw, Sample, Slot

__all__ = [
    "Draw",
    "Family",
    "OptimizerSettings",
    "Port",
    "Sample",
    "Slot",
    "TrainingBatch",
    "assert_conforms",
    "axis_sizes",
    "declare",
]
