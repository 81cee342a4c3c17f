import torch

from conformance.families.catalogue import FAMILIES
from conformance.families.subject import Subject
from conformance.reference.expectations import expect


def test_probes_wait_until_an_error_exceeds_the_least_bound_and_then_give_the_same_bound():
    subject, models = Subject(FAMILIES["qwen3"]), []

    @torch.no_grad()
    def observe(model):
        models.append(model)
        return {"logits": model(torch.arange(8)[None]).logits}

    lazy = expect(subject, observe, lazily=True).tensors["logits"]
    assert (lazy.allows(lazy.least_bound), lazy.is_telling, len(models)) == (True, True, 1)
    assert (lazy.allows(lazy.scale / 1000), len(models)) == (False, 4)
    assert lazy.bound == expect(subject, observe).tensors["logits"].bound > lazy.least_bound
    assert len(models) == 8
