"""What the oracle knows of torch's ops: their calls, and the layouts in which they need no communication."""

from conformance.ports.hyper_parallel.layout_oracle.catalogue import (
    elementwise,
    indexing,
    layers,
    products,
    reductions,
    shapes,
)
from conformance.ports.hyper_parallel.layout_oracle.samples import SampleFunction

__all__ = ["SAMPLE_FUNCTIONS"]

SAMPLE_FUNCTIONS: dict[str, SampleFunction] = {
    name: function
    for family in (elementwise, products, reductions, shapes, indexing, layers)
    for names, function in family.SAMPLES.items()
    for name in names.split()
}
