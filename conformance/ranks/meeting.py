"""How a pool's ranks find one another, and what they compute on. Free of torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Meeting:
    """`name` is a file's path or, `under_torchrun`, a prefix in torchrun's store."""

    name: str
    under_torchrun: bool = False
    device_type: str = "cpu"
    backend: str = "gloo"
