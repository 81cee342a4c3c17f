import pytest
import torch

from hyper_parallel.infer.config import THE_MODELS_OWN
from hyper_parallel.infer.utils import GenerationConfig

PREFIX = {"prefix_past_key_values": ()}


def test_defaults():
    assert {name: value for name, value in vars(GenerationConfig()).items() if value is not None} == {
        "max_new_tokens": 256,
        "temperature": 1.0,
        "top_k": 50,
        "top_p": 1.0,
        "do_sample": False,
        "eos_token_id": THE_MODELS_OWN,
        "pad_token_id": THE_MODELS_OWN,
        "repetition_penalty": 1.0,
        "use_cache": True,
        "context_parallel_cache": False,
        "gather_logits": False,
        "logits_gather_dim": -1,
    }


def test_values_at_the_edges_are_taken():
    GenerationConfig(max_new_tokens=0, top_k=0, top_p=1, eos_token_id=[0], mask_dtype=torch.half)
    GenerationConfig(context_parallel_rank=0, context_parallel_world_size=1, eos_token_id=None)
    GenerationConfig(
        **PREFIX, prefix_cache_length=0, prefix_sequence_shard_info={}, context_parallel_cache=True
    )


@pytest.mark.parametrize(
    ("name", "value", "others"),
    [
        *[("max_new_tokens", value, {}) for value in (-1, 1.5, True, None)],
        *[("temperature", value, {}) for value in (0, float("nan"), "1")],
        *[("top_p", value, {}) for value in (0, 1.1)],
        *[("eos_token_id", value, {}) for value in (-1, "2", [1, None])],
        *[("logits_processor", value, {}) for value in (3, [3])],
        ("stopping_criteria", [None], {}),
        ("repetition_penalty", 0, {}),
        ("top_k", -1, {}),
        ("pad_token_id", -1, {}),
        ("do_sample", "false", {}),
        ("logits_gather_dim", 0, {}),
        ("mask_dtype", "float32", {}),
        ("prefix_past_key_values", (), {"use_cache": False}),
        ("prefix_attention_mask", torch.ones(1), {}),
        ("prefix_cache_length", 0, {}),
        ("prefix_cache_length", -1, PREFIX),
        ("prefix_sequence_shard_info", {}, PREFIX),
        ("prefix_sequence_shard_info", {}, {"context_parallel_cache": True}),
        ("context_parallel_cache", True, {"use_cache": False}),
        ("context_parallel_rank", 0, {}),
        *[("context_parallel_rank", value, {"context_parallel_world_size": 2}) for value in (-1, 2)],
        ("context_parallel_world_size", 2, {}),
        ("context_parallel_world_size", 0, {"context_parallel_rank": 0}),
    ],
)
def test_a_bad_value_is_named(name, value, others):
    with pytest.raises(ValueError, match=name) as raised:
        GenerationConfig(**{name: value}, **others)
    assert str(raised.value).startswith(f"{name}={value!r}")
