"""transformers' own `generate` is the reference, which also pins the private hooks that the loop calls."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers

from conformance.families.batches import make_batch
from conformance.families.catalogue import FAMILIES
from conformance.families.reference import build_reference
from conformance.families.subject import Subject
from hyper_parallel import build_mesh, parallelize
from hyper_parallel.infer import GenerationConfig, generate

SETTINGS = {"max_new_tokens": 8, "eos_token_id": None, "pad_token_id": 1}
SAMPLING = {"do_sample": True, "temperature": 1.7, "top_k": 12, "top_p": 0.8}
CASES = [
    ("llama", "base", "prompts"),
    ("qwen2", "use_sliding_window", "left-padded"),
    ("qwen3", "vocab_size", "unmasked"),
    ("qwen2_5_vl", "base", "mixed images"),
    ("qwen2_5_vl", "use_sliding_window", "one image"),
]


def model_and_inputs(family="qwen3", variant="base", batch="prompts"):
    subject = Subject(FAMILIES[family], next(v for v in FAMILIES[family].variants if v.name == variant))
    inputs = make_batch(subject, batch, 0).inputs
    return build_reference(subject), {"attention_mask": torch.ones_like(inputs["input_ids"]), **inputs}


def ours(model, inputs, **settings):
    return generate(model, generation_config=GenerationConfig(**{**SETTINGS, **settings}), **inputs)


def same_as_transformers(model, inputs, **settings):
    torch.manual_seed(0)
    found = ours(model, inputs, **settings)
    torch.manual_seed(0)
    assert found.tolist() == model.generate(**inputs, **{**SETTINGS, **settings}).tolist()
    return found[:, inputs["input_ids"].shape[1] :]


def test_unset_ids_are_the_models_own():
    model, inputs = model_and_inputs()
    start, config = inputs["input_ids"].shape[1], GenerationConfig(max_new_tokens=8)
    endless = ours(model, inputs)
    model.generation_config.update(eos_token_id=[int(endless[0, start + 2])], pad_token_id=7)
    found = generate(model, generation_config=config, **inputs)
    assert found.equal(model.generate(**inputs, max_new_tokens=8))
    assert found[0, start + 3 :].tolist() == [7] * 5
    assert ours(model, inputs).equal(endless)
    assert config == GenerationConfig(max_new_tokens=8)


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_tokens_and_every_steps_logits(case, use_cache):
    model, inputs = model_and_inputs(*case)
    steps = []

    def record(input_ids, scores):
        steps.append(scores.clone())
        # Without a cache, a generated placeholder would be taken for an image's, by transformers too.
        return scores.index_fill(1, torch.tensor([5]), -torch.inf)

    same_as_transformers(model, inputs, use_cache=use_cache, logits_processor=[record])
    assert len(steps) == 16
    assert torch.stack(steps[:8]).equal(torch.stack(steps[8:]))


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [("gpt2", {}), ("bloom", {}), ("openai-gpt", {}), ("mamba", {"state_size": 4})],
)
def test_models_with_other_positions_and_caches(model_type, fields):
    sizes = {"vocab_size": 96, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **sizes, **fields, initializer_range=0.5)
    same_as_transformers(transformers.AutoModelForCausalLM.from_config(config).eval(), model_and_inputs()[1])


@pytest.mark.parametrize(("use_cache", "lengths"), [(True, [8, 1, 1]), (False, [8, 9, 10])])
def test_only_what_is_needed_is_computed(use_cache, lengths):
    model, inputs = model_and_inputs()
    embedded, projected = [], []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: embedded.append(args[0].shape[1]))
    model.lm_head.register_forward_pre_hook(lambda _, args: projected.append(args[0].shape[1]))
    ours(model, inputs, max_new_tokens=3, use_cache=use_cache)
    assert (embedded, projected) == (lengths, [1, 1, 1])


def test_a_model_that_declines_to_cache():
    model, inputs = model_and_inputs()
    expected = ours(model, inputs)
    model.activation_checkpointing_enable()
    assert ours(model.train(), inputs).equal(expected)


def test_images_leave_no_positions_behind_for_the_next_call():
    model, text = model_and_inputs("qwen2_5_vl")
    expected = ours(model, text)
    ours(model, model_and_inputs("qwen2_5_vl", batch="mixed images")[1])
    assert ours(model, text).equal(expected)


@pytest.mark.parametrize("pad_token_id", [1, None])
def test_rows_end_at_their_own_steps(pad_token_id):
    model, inputs = model_and_inputs()
    free = same_as_transformers(model, inputs)
    ends = [int(free[row, step]) for row, step in enumerate([0, 4, 2, 3])]
    ended = same_as_transformers(model, inputs, eos_token_id=ends, pad_token_id=pad_token_id)
    assert 1 < ended.shape[1] <= 5
    assert set(ended[0, 1:].tolist()) == {pad_token_id or ends[0]}


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 3.0},
        {"repetition_penalty": 0.5},
        SAMPLING,
        {"do_sample": True, "top_k": 0},
        {**SAMPLING, "repetition_penalty": 1.5, "logits_processor": [lambda ids, scores: scores - 1]},
    ],
)
def test_penalties_and_sampling(settings):
    model, inputs = model_and_inputs()
    assert not same_as_transformers(model, inputs, **settings).equal(same_as_transformers(model, inputs))


@pytest.mark.parametrize("eos_token_id", [None, 95])
def test_stopping_criteria_end_rows_one_by_one(eos_token_id):
    criteria = [lambda ids, scores: torch.tensor([9, 12, 10, 11]) == ids.shape[1]]
    tokens = same_as_transformers(*model_and_inputs(), stopping_criteria=criteria, eos_token_id=eos_token_id)
    assert tokens.shape[1] == 4


def test_no_new_tokens():
    model, inputs = model_and_inputs()
    assert ours(model, inputs, max_new_tokens=0).equal(inputs["input_ids"])


def test_padding_without_a_mask():
    model, inputs = model_and_inputs()
    ids = inputs["input_ids"].clamp(min=2).masked_fill(inputs["attention_mask"] == 0, 1)
    same_as_transformers(model, {"input_ids": ids})
    # Later in a row, a pad id that the model does not declare is text.
    ids[1, -1] = 1
    assert ours(model, {"input_ids": ids}).equal(ours(model, {**inputs, "input_ids": ids}))
    model.generation_config.pad_token_id = 1
    with pytest.raises(ValueError, match=r"input_ids.*right padding"):
        ours(model, {"input_ids": ids})


@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
@pytest.mark.parametrize(
    "own",
    [
        {},
        {"max_length": 11, "num_beams": 1, "min_length": 0, "cache_implementation": "hybrid"},
        {"max_new_tokens": 6, "temperature": 0.0, "min_p": 0.5, "repetition_penalty": 2.0},
        {"max_new_tokens": 9, "eos_token_id": list(range(40, 70)), **SAMPLING},
    ],
)
def test_the_models_own_config(own):
    model, inputs = model_and_inputs()
    vars(model.generation_config).update(own)
    torch.manual_seed(0)
    found = generate(model, **inputs)
    torch.manual_seed(0)
    assert found.tolist() == model.generate(**inputs).tolist()


@pytest.mark.parametrize(
    ("name", "value"),
    [("num_beams", 2), ("min_p", 0.1), ("forced_eos_token_id", 0), ("cache_implementation", "quantized")],
)
def test_a_setting_that_the_loop_lacks_is_refused_beside_one_that_only_it_has(name, value):
    model, inputs = model_and_inputs()
    vars(model.generation_config).update({name: value, "do_sample": True})
    with pytest.raises(NotImplementedError, match=f"{name}={value!r}.*mask_dtype"):
        generate(model, **inputs, mask_dtype=torch.bool)
    ours(model, inputs, max_new_tokens=1)


def _in_transformers_forms(mesh):
    reference, inputs = model_and_inputs()
    reference.generation_config.update(max_new_tokens=5, pad_token_id=1, repetition_penalty=1.5)
    model = parallelize(copy.deepcopy(reference), build_mesh(mesh))
    config = transformers.GenerationConfig(max_new_tokens=7, **SAMPLING)
    banning = transformers.LogitsProcessorList([transformers.SuppressTokensLogitsProcessor(range(48))])
    for keywords in (
        {"max_new_tokens": 3, "use_cache": False},
        {"max_new_tokens": None, "max_length": 12, "eos_token_id": list(range(40, 70)), **SAMPLING},
        {"generation_config": config},
        {"generation_config": config, "top_k": 2, "logits_processor": banning},
        {"num_beams": 2, "num_return_sequences": 2, "logits_processor": banning},
        {"generation_config": config, "min_p": 0.3},
        {"prefix_allowed_tokens_fn": lambda *_: [4, 5]},
    ):
        torch.manual_seed(0)
        found = generate(model, **inputs, **keywords)
        torch.manual_seed(0)
        assert found.tolist() == reference.generate(**inputs, **keywords).tolist(), keywords
    found = generate(model, **inputs, return_dict_in_generate=True, output_scores=True)
    assert len(found.scores) == 5
    found = generate(model, generation_config=GenerationConfig(**SETTINGS), max_new_tokens=2, **inputs)
    assert found.equal(ours(model, inputs, max_new_tokens=2))
    with pytest.raises(ValueError, match="num_beams is no field"):
        generate(model, generation_config=GenerationConfig(), num_beams=2, **inputs)


@pytest.mark.parametrize("mesh", ["tp=2", "pp=2"])
def test_transformers_keywords_and_config(ranks, mesh):
    ranks(2).run(_in_transformers_forms, mesh)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("input_ids", torch.ones(1, 0).long(), "empty"),
        ("input_ids", torch.ones(0, 2).long(), "empty"),
        ("input_ids", torch.ones(2).long(), "2-D"),
        ("input_ids", [[3, 4]], "2-D"),
        ("input_ids", torch.ones(1, 2), "float32"),
        ("input_ids", torch.tensor([[3, 96]]), "96, outside"),
        ("input_ids", torch.tensor([[-1, 3]]), "-1, outside"),
        ("attention_mask", torch.ones(1, 3), r"\(1, 3\)"),
        ("attention_mask", torch.tensor([[1, 0]]), "right padding"),
        ("attention_mask", torch.zeros(1, 2), "all padding"),
        ("attention_mask", torch.tensor([[-torch.inf, 0]]), "-inf"),
        ("generation_config", {"max_new_tokens": 3}, "dict"),
        ("max_new_tokens", -3, "0 or more"),
        ("max_tokens", 3, "no setting"),
        ("model", torch.nn.Linear(1, 1), "Linear"),
    ],
)
def test_a_bad_argument_is_named(name, value, message):
    with pytest.raises(ValueError, match=f"^{name}.*{message}"):
        generate(**{"model": model_and_inputs()[0], "input_ids": torch.tensor([[3, 4]]), name: value})


def _generate_in_parallel(case):
    model, inputs = model_and_inputs(*case)
    parallelize(model, build_mesh("tp=2"))
    torch.manual_seed(dist.get_rank())
    gathering = {"gather_logits": True, "logits_process_group": dist.group.WORLD}
    return [ours(model, inputs, **settings).tolist() for settings in ({}, {**SAMPLING, **gathering})]


@pytest.mark.parametrize("case", CASES[1:4], ids="-".join)
def test_ranks_with_unlike_random_states_give_the_plain_models_tokens(ranks, case):
    model, inputs = model_and_inputs(*case)
    torch.manual_seed(0)
    expected = [model.generate(**inputs, **SETTINGS, **settings).tolist() for settings in ({}, SAMPLING)]
    assert ranks(2).run(_generate_in_parallel, case) == [expected] * 2
