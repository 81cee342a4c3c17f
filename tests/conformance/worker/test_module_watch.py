import torch
from torch import nn

from conformance.worker.module_names import own_names, reference_names
from conformance.worker.module_watch import ModuleWatch


def test_the_module_is_known_in_both_passes():
    model, places = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1)), []

    def note(*_):
        places.append(watch.current())

    model[1].register_forward_hook(lambda _, args, output: note() or (output.register_hook(note) and None))
    model[0].weight.register_hook(note)
    watch = ModuleWatch(own_names(model))
    model(torch.ones(2)).backward()
    assert [(place.name, place.backward) for place in places] == [("1", False), ("1", True), ("0", True)]
    assert places == sorted(places, key=lambda place: place.order)
    assert not watch.current().name


def test_wrappers_and_replacements_take_the_references_names():
    reference = nn.ModuleDict({"first": nn.Linear(2, 2), "second": nn.Linear(2, 2)})
    original, kept = own_names(reference), reference.first
    reference.first, reference.second = nn.Sequential(kept), nn.Sequential(nn.Tanh())
    names = reference_names(nn.ModuleDict({"module": reference}), original)
    assert (names[reference], names[reference.first], names[kept], names[reference.second]) == (
        "",
        "first",
        "first",
        "second",
    )
    assert reference.second[0] not in names
