"""Prefix caches and the context-parallel cache. The `generation` check compares their logits."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import transformers

from hyper_parallel import GenerationConfig, generate, parallelize
from hyper_parallel.infer import ContextParallelCache, SequenceShardInfo, prefill
from tests.models import assert_close, mesh_of, small_batch, small_model

CONFIG = GenerationConfig(max_new_tokens=6, eos_token_id=None, pad_token_id=None)
SHARDED = replace(CONFIG, context_parallel_cache=True)
IDS = torch.arange(2, 42).view(2, 20)
WINDOWED = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}


def plain_tokens(model, ids=IDS, **inputs):
    return model.generate(ids, max_new_tokens=6, eos_token_id=None, pad_token_id=0, **inputs)[
        :, ids.shape[1] :
    ]


def after(model, prefix, config=CONFIG, ids=IDS[:, 15:], **settings):
    return generate(model, ids, replace(config, prefix_past_key_values=prefix, **settings))[:, ids.shape[1] :]


@pytest.mark.parametrize("form", ["prefill", "a call with gradients", "pairs"])
def test_a_prefix_in_any_form_serves_many_calls(form):
    model = small_model(**WINDOWED if form != "pairs" else {})
    prefix = prefill(model, IDS[:, :15]) if form == "prefill" else model(IDS[:, :15], use_cache=True).cache
    keys = [layer.keys.detach().clone() for layer in prefix.layers]
    given = [(layer.keys, layer.values) for layer in prefix.layers] if form == "pairs" else prefix
    for _ in range(2):
        assert after(model, given, prefix_cache_length=15).equal(plain_tokens(model))
    assert all(layer.keys.equal(before) for layer, before in zip(prefix.layers, keys, strict=True))


def test_suffixes_of_unlike_lengths_share_a_prefix_unless_a_window_would_count_the_gap():
    mask = torch.tensor([[1] * 5, [0, 0, 1, 1, 1]])

    def continued(model):
        config = replace(CONFIG, prefix_past_key_values=prefill(model, IDS[:, :15]))
        return generate(model, IDS[:, 15:], config, mask)[1, 5:]

    without_the_gap = torch.cat([IDS[1:, :15], IDS[1:, 17:]], 1)
    assert continued(small_model()).equal(plain_tokens(small_model(), without_the_gap)[0])
    with pytest.raises(ValueError, match=r"rows \[1\] have padding between"):
        continued(small_model(**WINDOWED))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prefix_cache_length": 14}, "prefix_cache_length=14, but the prefix has 15"),
        ({"prefix_attention_mask": torch.ones(2, 14)}, r"not \(2, 15\)"),
        (
            {"prefix_attention_mask": torch.ones(2, 15).triu()},
            "not the mask that the prefix was computed with",
        ),
        ({"ids": IDS[:1, 15:]}, "has 2 rows, but input_ids has 1"),
        (
            {"config": SHARDED, "prefix_sequence_shard_info": SequenceShardInfo(0, 1, 15)},
            "a whole DynamicCache",
        ),
        ({"config": SHARDED, "context_parallel_rank": 1, "context_parallel_world_size": 2}, "rank 0 of 1"),
    ],
)
def test_a_prefix_that_disagrees_is_an_error(settings, message):
    with pytest.raises(ValueError, match=message):
        after(small_model(), prefill(small_model(), IDS[:, :15]), **settings)


def test_what_cannot_be_sharded_is_refused():
    with pytest.raises(NotImplementedError, match="LinearAttentionAndFullAttentionLayer"):
        ContextParallelCache(transformers.FalconH1Config(), None)
    with pytest.raises(ValueError, match=r"needs hyper_parallel\.generate"):
        plain_tokens(small_model(), cache=ContextParallelCache(small_model().config, None))


def shares_while_decoding():
    reference = small_model(**WINDOWED)
    model, ids = parallelize(copy.deepcopy(reference), mesh_of("cp=3")), torch.arange(400).view(2, 200) % 96
    caches = [
        ContextParallelCache(model.config, mesh_of("cp=3").get_group()),
        transformers.DynamicCache(config=model.config),
    ]
    with torch.no_grad():
        for tokens in (ids[:, :191], *ids[:, 191:].split([1, 1, 5, 1, 1], 1)):
            assert_close(
                *(
                    each(tokens, cache=cache).logits
                    for each, cache in zip((model, reference), caches, strict=True)
                )
            )
            for own, whole in zip(*(cache.layers for cache in caches), strict=True):
                start = whole.get_seq_length() - whole.keys.shape[2]
                assert_close(
                    own.keys, whole.keys[:, :, [position - start for position in own.shard_info.positions]]
                )
    held, whole = (
        sum(each.untyped_storage().nbytes() for layer in cache.layers for each in (layer.keys, layer.values))
        for cache in caches
    )
    return held / whole, list(caches[0].shard_info.positions)


def test_each_rank_holds_its_share_and_says_which(ranks):
    shares, positions = zip(*ranks(3).run(shares_while_decoding), strict=True)
    assert max(shares) <= 1.1 / 3
    assert sorted(position for own in positions for position in own) == list(range(200))


def plain_model_over_a_group(family):
    model, config = small_model(family).float(), replace(SHARDED, context_process_group=dist.group.WORLD)
    assert generate(model, IDS[:, :1], config)[:, 1:].equal(plain_tokens(model, IDS[:, :1]))
    prefix = prefill(model, IDS[:, :15], config)
    assert after(model, prefix, config, prefix_sequence_shard_info=prefix.shard_info).equal(
        plain_tokens(model)
    )
    if not any(prefix.is_sliding):
        pairs = [(layer.keys, layer.values) for layer in prefix.layers]
        assert after(model, pairs, config, prefix_sequence_shard_info=prefix.shard_info).equal(
            plain_tokens(model)
        )
    with pytest.raises(ValueError, match="needs context_parallel_cache"):
        after(model, prefix)
    torch.manual_seed(dist.get_rank())
    return generate(model, IDS, replace(config, do_sample=True)).tolist()


@pytest.mark.parametrize("family", ["qwen3", "gpt_oss", "deepseek_v3"])
def test_a_plain_model_shards_its_cache_over_a_group(ranks, family):
    first, *others = ranks(3).run(plain_model_over_a_group, family)
    assert others == [first] * 2


class Collector:
    def __init__(self):
        self.seen = []

    def put(self, value):
        self.seen.append(value.tolist())

    def end(self):
        self.seen.append("end")


def test_a_streamer_sees_what_transformers_shows_it():
    model, ours, theirs = small_model(), Collector(), Collector()
    generate(model, IDS, replace(CONFIG, mask_dtype=torch.bool), streamer=ours)
    plain_tokens(model, streamer=theirs)
    assert ours.seen == theirs.seen
    with pytest.raises(ValueError, match="outside the vocabulary"):
        generate(model, IDS + 96, CONFIG, streamer=(waiting := Collector()))
    assert waiting.seen == ["end"]


def test_a_suffix_may_begin_with_the_default_pad_id():
    model, ids = small_model(), IDS.index_fill(1, torch.tensor(15), 0)
    expected = plain_tokens(model, ids, attention_mask=torch.ones_like(ids))
    assert after(model, prefill(model, ids[:, :15]), ids=ids[:, 15:], pad_token_id=0).equal(expected)


def test_pairs_that_a_window_may_have_shortened_are_refused():
    model = small_model("mistral")
    with pytest.raises(ValueError, match="may have dropped"):
        after(model, [(layer.keys, layer.values) for layer in prefill(model, IDS[:, :15]).layers])


def test_a_prefix_with_images_must_come_from_prefill():
    model, batch = small_model("qwen2_vl"), small_batch("one image", "qwen2_vl")
    with torch.no_grad():
        config = GenerationConfig(prefix_past_key_values=model(**batch, use_cache=True).cache)
    with pytest.raises(ValueError, match="make the prefix with"):
        generate(model, batch["input_ids"][:, -1:], config)


def share_a_cache_between_other_weights():
    model = small_model()
    model.lm_head.weight.data += dist.get_rank()
    config = GenerationConfig(context_parallel_cache=True, context_process_group=dist.group.WORLD)
    with pytest.raises(ValueError, match="theirs differ"):
        generate(model, IDS, config)


def test_the_ranks_of_a_cache_must_hold_the_same_weights(ranks):
    ranks(2).run(share_a_cache_between_other_weights)


def past_phi3s_short_context():
    factors = {"short_factor": [1.0] * 4, "long_factor": [5.0] * 4, "factor": 8.0, "rope_theta": 1e4}
    for rope in ({}, {"rope_parameters": {"rope_type": "longrope", **factors}}):
        reference = small_model("phi3", original_max_position_embeddings=8, **rope)
        model = parallelize(copy.deepcopy(reference), mesh_of("cp=2"))
        for ids in (IDS[:, :6], IDS):
            assert generate(model, ids, SHARDED)[:, -6:].equal(plain_tokens(reference, ids))
        if rope:
            with pytest.raises(ValueError, match="changes after 8 tokens"):
                after(model, prefill(model, IDS[:, :4]), ids=IDS[:, 4:])
        else:
            assert after(model, prefill(model, IDS[:, :4]), ids=IDS[:, 4:]).equal(plain_tokens(reference))


def test_a_model_that_drops_its_cache_still_generates_right(ranks):
    ranks(2).run(past_phi3s_short_context)


def stay_together():
    model, rank = parallelize(small_model(), mesh_of("tp=2")), dist.get_rank()
    clock = [lambda ids, scores, **_: torch.tensor([ids.shape[1] >= 22 + rank] * 2)]
    lengths = [generate(model, IDS, replace(CONFIG, stopping_criteria=clock)).shape[1] - 20]
    lengths.append(plain_tokens(model, stopping_criteria=clock).shape[1])
    only_first = {"stopping_criteria": None if rank else clock}
    lengths.append(generate(model, IDS, replace(CONFIG, **only_first)).shape[1] - 20)
    lengths.append(plain_tokens(model, **only_first).shape[1])
    for ids, config in ((IDS + rank, CONFIG), (IDS, replace(CONFIG, temperature=1 + rank))):
        with pytest.raises(ValueError, match="differ between ranks"):
            generate(model, ids, config)
    sharded, prompts = parallelize(small_model(), mesh_of("fsdp=2")), small_batch("prompts")
    if rank:
        prompts["attention_mask"] = prompts["attention_mask"].flip(1)
    with pytest.raises(ValueError, match="right padding"):
        generate(sharded, generation_config=CONFIG, **prompts)
    with pytest.raises(ValueError, match="outside the vocabulary"):
        plain_tokens(sharded, IDS + 60 * rank)
    assert plain_tokens(sharded).equal(plain_tokens(small_model()))
    return lengths


def test_ranks_stop_together_and_all_learn_of_a_bad_prompt(ranks):
    assert ranks(2).run(stay_together) == [[2] * 4] * 2
