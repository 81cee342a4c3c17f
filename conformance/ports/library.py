"""Where users import the library's port from."""

from conformance.ports.hyper_parallel.port import LibraryPort

__all__ = ["LibraryPort"]
