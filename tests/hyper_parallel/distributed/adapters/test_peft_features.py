"""peft's other methods and options work on a split model, or are refused by name."""

import copy
import functools
import warnings

import pytest
import torch
import torch.distributed as dist
import transformers

import hyper_parallel
from tests.hyper_parallel.autorecipe.test_towers import llava, with_images
from tests.hyper_parallel.distributed.adapters.comparing import (
    ODD,
    ROWS,
    adapted,
    close,
    on,
    optimizer_of,
    own_rows,
    same_gradients,
    same_logits,
    split,
    step_beside,
)
from tests.models import small_batch, small_model
from tests.running import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def switch_adapters(mesh):
    models = []
    for model in (split(small_model(**ODD), mesh), small_model(**ODD)):
        model = adapted(model, target_modules=["q_proj", "embed_tokens"], modules_to_save=["lm_head"])
        models.append(adapted(model, adapter_name="other", seed=1, target_modules=["o_proj", "embed_tokens"]))
    for change in (
        lambda model: model.set_adapter("other"),
        lambda model: model.set_adapter("default"),
        lambda model: (model.merge_adapter(), model.unmerge_adapter()),
        lambda model: (model.set_adapter("other"), model.delete_adapter("default")),
    ):
        for model in models:
            change(model)
        step_beside(*models, [optimizer_of(model) for model in models])
    assert not any("default" in name for name in models[0].state_dict())
    same_logits(*(model.unload() for model in models))


@pytest.mark.parametrize("mesh", ["fsdp=2,tp=2", "pp=2"])
def test_adapters_are_added_switched_merged_and_deleted(ranks, mesh):
    on(ranks, mesh).run(switch_adapters, mesh)


def tune_in_bfloat16(mesh, options):
    config = {"target_modules": "all-linear", "modules_to_save": ["norm"]}
    reference = adapted(small_model(**ODD).bfloat16().float(), **config)
    model = adapted(split(small_model(**ODD).bfloat16(), mesh, **options), **config)
    assert {weight.dtype for name, weight in model.named_parameters() if "lora_" in name} == {torch.float32}
    rows = own_rows(model)
    model(input_ids=rows, labels=rows).loss.backward()
    reference(input_ids=ROWS, labels=ROWS).loss.backward()
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            close(weight.grad.float(), reference.get_parameter(name).grad, name, tolerance=0.1)


@pytest.mark.parametrize(
    ("mesh", "options"),
    [("fsdp=2", {}), ("tp=2", {"mixed_precision": "bfloat16", "cpu_offload": True})],
    ids=str,
)
def test_adapters_of_a_bfloat16_model_are_float32(ranks, mesh, options):
    ranks(2).run(tune_in_bfloat16, mesh, options)


def classify(mesh):
    def classifier():
        config = small_model(**ODD, pad_token_id=0).config
        torch.manual_seed(0)
        return transformers.AutoModelForSequenceClassification.from_config(config).double()

    options = {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens"], "task_type": "SEQ_CLS"}
    with warnings.catch_warnings(action="ignore", category=hyper_parallel.UnsplitWarning):
        model, reference = adapted(split(classifier(), mesh), **options), adapted(classifier(), **options)
    for each in (model, reference):
        each(input_ids=ROWS, labels=torch.tensor([0, 1, 1, 0]), use_cache=False).loss.backward()
    same_gradients(model, reference)


@pytest.mark.parametrize("mesh", ["tp=2", "pp=2"])
def test_a_classifiers_head_is_trained_beside_the_adapters(ranks, mesh):
    ranks(2).run(classify, mesh)


def tune_with_images(family, mesh):
    options = {"target_modules": "all-linear"}
    model, reference = (
        adapted(split(small_model(family), mesh), **options),
        adapted(small_model(family), **options),
    )
    batch = small_batch("mixed images", family)
    for each in (model, reference):
        each(**batch, labels=batch["input_ids"], use_cache=False).loss.backward()
    same_gradients(model, reference, tolerance=1e-4)


@pytest.mark.parametrize("mesh", ["tp=2", "cp=2", "pp=2"])
def test_a_tower_and_linear_attention_take_adapters(ranks, mesh):
    ranks(2).run(tune_with_images, "qwen3_5", mesh)


def tune_a_tower_that_some_ranks_skip():
    options = {"target_modules": ["q_proj", "fc2"], "modules_to_save": ["multi_modal_projector"]}
    model, reference = adapted(split(llava(), "fsdp=2"), **options), adapted(llava(), **options)
    for _ in ("with adapters", "merged"):
        batches = [with_images(0, 0), with_images(2, 1)]
        (sum(reference(**batch).loss for batch in batches) / 2).backward()
        hyper_parallel.train_step(model, batches[dist.get_rank()])
        same_gradients(model, reference)
        for each in (model, reference):
            each.zero_grad()
        if hasattr(model, "merge_and_unload"):
            model, reference = (each.merge_and_unload().requires_grad_() for each in (model, reference))


@pytest.mark.filterwarnings("ignore::hyper_parallel.UnsplitWarning")
def test_adapters_in_a_tower_get_gradients_from_the_ranks_with_images(ranks):
    ranks(2).run(tune_a_tower_that_some_ranks_skip)


def refuse(mesh):
    import peft

    model, reference = split(small_model(**ODD), mesh), small_model(**ODD)
    names = list(model.state_dict())
    lora = functools.partial(peft.LoraConfig, target_modules=["q_proj"])
    for config, words, options in [
        (lora(use_dora=True), "use_dora", {}),
        (lora(trainable_token_indices=[1]), "trainable_token_indices", {}),
        (lora(layer_replication=[(0, 2), (0, 2)]), "layer_replication", {}),
        (lora(init_lora_weights="pissa"), "'pissa' needs whole weights", {}),
        (lora(modules_to_save=["layers.1.mlp"]), "layers.1.mlp: modules_to_save takes no layer or block", {}),
        (lora(), "low_cpu_mem_usage", {"low_cpu_mem_usage": True}),
        (peft.IA3Config(), "the method IA3", {}),
        (
            peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
            "the method PROMPT_TUNING",
            {},
        ),
    ]:
        with pytest.raises(NotImplementedError, match=words):
            peft.get_peft_model(model, config, **options)
    with pytest.raises(NotImplementedError, match=r"PeftModel\.from_pretrained"):
        model.load_adapter("anywhere")
    assert list(model.state_dict()) == names
    step_beside(model, reference, ())

    tied = adapted(split(small_model(**ODD, tie_word_embeddings=True), mesh), target_modules=["lm_head"])
    with pytest.raises(NotImplementedError, match="add_weighted_adapter"):
        tied.add_weighted_adapter(["default"], [1.0], "sum")
    if mesh == "pp=2":
        with pytest.raises(NotImplementedError, match="tied to the embedding can't be merged"):
            tied.merge_and_unload()
        return
    with pytest.raises(NotImplementedError, match="use_dora"):
        split(adapted(small_model(), target_modules=["q_proj"], use_dora=True), mesh)
    whole = adapted(small_model(), target_modules=["q_proj"])
    with pytest.raises(NotImplementedError, match="q_proj has an adapter, but the recipe replaces it"):
        split(whole, mesh, recipe=ROOT / "examples/recipes/fused.yaml")
    close(whole(ROWS).logits, adapted(small_model(), target_modules=["q_proj"])(ROWS).logits)


@pytest.mark.parametrize("mesh", ["tp=2", "pp=2"])
def test_what_cant_be_split_is_refused_by_name_and_changes_nothing(ranks, mesh):
    ranks(2).run(refuse, mesh)


def tune_on_whole_layers(folder, mesh):
    import peft

    for config in (
        peft.LoraConfig(target_modules=["q_proj"], use_dora=True, init_lora_weights=False),
        peft.IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"]),
    ):
        torch.manual_seed(0)
        reference = peft.get_peft_model(small_model(**ODD), config)
        model = split(copy.deepcopy(reference), mesh)
        step_beside(model, reference, (optimizer_of(model), optimizer_of(reference)))
        model.save_pretrained(folder / config.peft_type)
        same_logits(model, peft.PeftModel.from_pretrained(small_model(**ODD), folder / config.peft_type))


@pytest.mark.parametrize("mesh", ["cp=2", "pp=2"])
def test_dora_and_ia3_are_split_with_their_layers_without_tp(ranks, tmp_path, mesh):
    ranks(2).run(tune_on_whole_layers, tmp_path, mesh)
