import inspect

import pytest

from conformance import Port
from conformance.findings import Skip
from conformance.ports.contract import hooks_of

OPTIONAL = [
    "from_checkpoint",
    "clip_gradients",
    "save",
    "load",
    "mesh_to_resume_on",
    "build_from_folder",
    "export_to_folder",
]


@pytest.mark.parametrize("name", OPTIONAL)
def test_a_hook_that_a_port_lacks_skips_and_never_passes(name):
    hook = getattr(Port(), name)
    with pytest.raises(Skip, match=f"has no {name} method"):
        hook(*(None for _ in inspect.signature(hook).parameters))


def test_a_port_must_build():
    class Idle(Port):
        pass

    with pytest.raises(TypeError, match="Idle must override build"):
        Idle().build(None, None)


def test_hooks_count_when_inherited_or_set_on_the_instance():
    class Saves(Port):
        def save(self, model, optimizer, folder): ...

    class Child(Saves):
        pass

    port = Child()
    port.load = lambda model, optimizer, folder: None
    assert hooks_of(port) == {"save", "load"}
