"""A pytest plugin that runs a parallel port beside its reference and says where they differ.

Importing it imports no torch: it loads in every pytest run of its environment.
"""

from conformance.ports.contract import Port

__all__ = ["Port"]
