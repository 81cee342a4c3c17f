"""LoRA on a split model does what it does in one process, from the first step to the merged model."""

import functools

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import Replicate, Shard

import hyper_parallel
from tests.hyper_parallel.distributed.adapters.comparing import (
    ODD,
    ROWS,
    adapted,
    close,
    on,
    on_all_ranks,
    optimizer_of,
    own_rows,
    same_gradients,
    same_logits,
    same_weights,
    split,
    step_beside,
)
from tests.models import mesh_of, small_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
LINEARS = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
# The family, its fields, and the adapter's options.
CASES = {
    "ends": (
        "qwen3",
        {**ODD, "attention_bias": True, "num_key_value_heads": 1, "pad_token_id": 60},
        {"target_modules": [*LINEARS, "embed_tokens", "lm_head"], "task_type": "CAUSAL_LM"},
    ),
    "saved": (
        "qwen3",
        {**ODD, "tie_word_embeddings": True},
        {"target_modules": "all-linear", "modules_to_save": ["lm_head", "embed_tokens", "norm", "q_norm"]},
    ),
    "fused": ("phi3", {"num_hidden_layers": 2}, {"target_modules": "all-linear", "use_rslora": True}),
    "experts": (
        "qwen3_moe",
        {"num_experts": 3, "num_hidden_layers": 2},
        {"target_modules": ["q_proj"], "target_parameters": [*EXPERTS, "mlp.gate.weight"]},
    ),
    "transposed": ("gpt_oss", {"num_hidden_layers": 2}, {"target_modules": [], "target_parameters": EXPERTS}),
    "conv1d": (
        "gpt2",
        {},
        {"target_modules": ["c_attn", "c_proj", "c_fc", "wte"], "bias": "lora_only"},
    ),
    "biases": ("qwen2", {"num_hidden_layers": 2}, {"target_modules": ATTENTION[:3], "lora_bias": True}),
    "one stage": ("qwen3", ODD, {"target_modules": ["down_proj"], "layers_to_transform": [1]}),
}


def plain(family, fields):
    if family != "gpt2":
        return small_model(family, **fields)
    torch.manual_seed(0)
    quiet = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = transformers.GPT2Config(vocab_size=97, n_embd=32, n_layer=2, n_head=4, **quiet)
    return transformers.GPT2LMHeadModel(config).double().eval()


def tune_export_and_merge(folder, case, mesh, when):
    import peft

    family, fields, options = CASES[case]
    reference = adapted(plain(family, fields), **options)
    seed = dist.get_rank()  # the first rank's counts
    if when == "before":
        model = split(adapted(plain(family, fields), seed=seed, **options), mesh)
        assert isinstance(model, peft.PeftModel)
    else:
        model = split(plain(family, fields), mesh)
        model(own_rows(model)).logits.sum().backward()  # after which `fully_shard` has set itself up
        model.zero_grad()
        model = adapted(model, seed=seed, **options)
    same_weights(model, reference)
    optimizers = optimizer_of(model), optimizer_of(reference)
    step_beside(model, reference, optimizers)
    step_beside(model, reference, optimizers, plain_call=True)

    expected = own_rows(model, reference.generate(input_ids=ROWS, max_new_tokens=2, min_new_tokens=2))
    assert model.generate(input_ids=own_rows(model), max_new_tokens=2, min_new_tokens=2).equal(expected)
    config = hyper_parallel.GenerationConfig(max_new_tokens=2, eos_token_id=None)
    expected = reference.generate(input_ids=ROWS, max_new_tokens=2, eos_token_id=None)
    assert hyper_parallel.generate(model, own_rows(model), config).equal(own_rows(model, expected))
    with model.disable_adapter(), reference.disable_adapter():
        same_logits(model, reference)

    model.save_pretrained(folder / "adapter")
    strictly = {"is_trainable": True, "strict_adapter_check": "error"}
    exported = peft.PeftModel.from_pretrained(plain(family, fields), folder / "adapter", **strictly)
    same_weights(exported, reference)
    hyper_parallel.save_checkpoint(folder / "run", model, optimizers[0])
    resumed = peft.PeftModel.from_pretrained(
        split(plain(family, fields), mesh), folder / "adapter", **strictly
    )
    same_weights(resumed, reference)
    hyper_parallel.load_checkpoint(folder / "run", resumed, optimizer := optimizer_of(resumed))
    step_beside(resumed, reference, (optimizer, optimizers[1]))

    merged, reference = resumed.merge_and_unload(safe_merge=True), reference.merge_and_unload()
    same_weights(merged, reference)
    merged.save_pretrained(folder / "merged")
    loaded = type(reference).from_pretrained(folder / "merged", experts_implementation="eager")
    close(loaded(ROWS).logits, reference(ROWS).logits)
    step_beside(merged.requires_grad_(), reference.requires_grad_(), ())


@pytest.mark.parametrize(
    ("case", "mesh", "when"),
    [
        ("ends", "tp=2", "after"),
        ("ends", "tp=2 sp=1", "before"),
        ("ends", "cp=2", "after"),
        ("ends", "pp=2", "after"),
        ("ends", "fsdp=2,tp=2", "after"),
        ("saved", "tp=2 sp=1", "after"),
        ("saved", "dp=2", "before"),
        ("saved", "pp=2", "after"),
        ("saved", "pp=2,fsdp=2", "before"),
        ("fused", "fsdp=2,tp=2", "before"),
        ("experts", "fsdp=2", "before"),
        ("experts", "fsdp=2,cp=2 ep=2", "after"),
        ("transposed", "tp=2", "after"),
        ("conv1d", "tp=2", "after"),
        ("conv1d", "pp=2", "before"),
        ("biases", "tp=2", "before"),
        ("one stage", "pp=2", "after"),
    ],
)
def test_lora_matches_one_process(ranks, tmp_path, case, mesh, when):
    on(ranks, mesh).run(tune_export_and_merge, tmp_path, case, mesh, when)


def lie_as_their_base_layers(folder):
    model = hyper_parallel.from_pretrained(folder, mesh_of("tp=2"))
    options = {"target_modules": ["q_proj", "o_proj", "embed_tokens"], "target_parameters": EXPERTS[:1]}
    return {
        ".".join(name.replace(".default", "").removesuffix(".weight").split(".")[-2:]): weight.placements[0]
        for name, weight in adapted(model, **options).named_parameters()
        if weight.requires_grad
    }


def test_a_factor_is_cut_along_the_side_that_it_shares_with_its_base_layer(ranks, tmp_path):
    small_model("qwen3_moe", num_hidden_layers=1).save_pretrained(tmp_path)
    assert ranks(2).run(lie_as_their_base_layers, tmp_path)[0] == {
        "embed_tokens.lora_embedding_A": Shard(1),
        "embed_tokens.lora_embedding_B": Replicate(),
        "q_proj.lora_A": Replicate(),
        "q_proj.lora_B": Shard(0),
        "o_proj.lora_A": Shard(1),
        "o_proj.lora_B": Replicate(),
        "experts.lora_A": Shard(0),
        "experts.lora_B": Replicate(),
    }


def drop_out(mesh, is_training):
    """The ranks' masks, joined, are played back in one process."""
    options = {"target_modules": ["q_proj", "down_proj"], "lora_dropout": 0.5}
    reference = adapted(small_model(num_hidden_layers=2), **options)
    model = split(small_model(num_hidden_layers=2).train(is_training), mesh)
    if is_training:
        model.activation_checkpointing_enable()
    model = adapted(model, seed=dist.get_rank(), **options)
    masks = {}

    def note(name, dropout, args, output):
        masks.setdefault(name, output != 0)

    for name, module in model.named_modules():
        if name.endswith("lora_dropout.default"):
            module.register_forward_hook(functools.partial(note, name))
    rows = ROWS[:, :10]
    model(input_ids=rows, labels=rows, use_cache=False).loss.backward()
    for name in masks:
        first, second = on_all_ranks(masks[name])
        assert first.equal(second) == ("q_proj" in name), name
        assert 0.4 < first.double().mean() < 0.6
        mask = first if "q_proj" in name else torch.cat([first, second], -1)
        reference.get_submodule(name).forward = functools.partial(torch.mul, mask * 2)
    reference(input_ids=rows, labels=rows).loss.backward()
    assert len(masks) == 4
    same_gradients(model, reference)


@pytest.mark.parametrize(("mesh", "is_training"), [("tp=2", False), ("tp=2 sp=1", True)])
def test_dropout_is_that_of_one_process_with_a_seed_for_each_rank(ranks, mesh, is_training):
    ranks(2).run(drop_out, mesh, is_training)


def drop_out_before_the_head():
    model = adapted(split(small_model(), "cp=2"), target_modules=["lm_head"], lora_dropout=0.5).train()
    masks = []
    model.lm_head.lora_dropout.default.register_forward_hook(lambda *call: masks.append(call[2] != 0))
    model(input_ids=ROWS[:, :10], labels=ROWS[:, :10]).loss.backward()
    return masks[0]


def test_the_heads_pieces_of_a_sequence_get_masks_of_their_own(ranks):
    first, second = ranks(2).run(drop_out_before_the_head)
    assert 0.4 < (first == second).double().mean() < 0.6
