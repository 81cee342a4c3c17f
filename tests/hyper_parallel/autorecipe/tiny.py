"""Small transformers models of types that have no recipe, with weights that show faults."""

import torch
import transformers

from conformance.families.weights import randomise

SIZES = {
    "vocab_size": 97,
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "pad_token_id": 0,
}
TOKENS = {"bos_token_id": 1, "eos_token_id": 2}


def tiny(model_type, auto="CausalLM", **fields):
    config = transformers.AutoConfig.for_model(model_type, **SIZES | TOKENS | fields)
    return built(config, auto)


def built(config, auto="CausalLM"):
    kind = getattr(transformers, f"AutoModelFor{auto}" if auto else "AutoModel")
    model = kind.from_config(config, experts_implementation="eager")
    randomise(model, 0)
    return model.eval()


def rows(count=2, seed=0):
    """The last row has padding on the left, and so fewer labels."""
    ids = torch.randint(10, 90, (count, 9), generator=torch.Generator().manual_seed(seed))
    mask = torch.ones_like(ids)
    mask[-1, : 2 + seed] = 0
    labels = ids.masked_fill(mask * mask.roll(1, 1) == 0, -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def assert_near(found, expected):
    found = found.full_tensor() if hasattr(found, "full_tensor") else found
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def assert_near_gradients(model, reference):
    for name, weight in model.named_parameters():
        expected = reference.get_parameter(name).grad
        assert (weight.grad is None) == (expected is None), name
        if expected is not None:
            assert_near(weight.grad, expected)
