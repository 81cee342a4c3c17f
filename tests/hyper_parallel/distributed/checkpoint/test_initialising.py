import copy
import weakref
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import transformers

from hyper_parallel import from_config, save_pretrained, train_step
from hyper_parallel.distributed.checkpoint import initialising
from tests.models import assert_close, assert_same_gradients, labelled, mesh_of, small_model

EAGER = {"dtype": "float64", "experts_implementation": "eager"}


def config_of(family):
    if family == "gpt2":  # it has no recipe, and a block initialises its child's weight anew
        return transformers.GPT2Config(
            n_embd=64, n_layer=2, n_head=4, vocab_size=97, bos_token_id=1, eos_token_id=1
        )
    fields = {"tie_word_embeddings": True, "pad_token_id": 3} if family == "qwen3" else {}
    return small_model(family, **fields).config


def export_new(family, mesh, options, folder):
    config = config_of(family)
    torch.manual_seed(5 + dist.get_rank())
    save_pretrained(from_config(config, mesh_of(mesh), dtype="float32", **options), folder)


@pytest.mark.parametrize(
    ("family", "setups"),
    [
        ("qwen3", [(2, "dp=2", {}), (2, "cp=2", {}), (2, "pp=2", {}), (4, "fsdp=2,tp=2", {})]),
        ("phi3", [(2, "tp=2", {}), (2, "tp=2", {"validate": True})]),
        ("qwen3_5_moe", [(2, "fsdp=2", {"ep": 2, "mixed_precision": "bfloat16"})]),
        ("deepseek_v3", [(2, "tp=2", {})]),
        ("gpt2", [(2, "fsdp=2", {})]),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_one_seed_gives_transformers_distributions_and_the_same_weights_on_any_mesh(
    ranks, tmp_path, family, setups
):
    exported = []
    for number, (size, mesh, options) in enumerate([(1, "dp=1", {}), *setups]):
        ranks(size).run(export_new, family, mesh, options, tmp_path / str(number))
        exported.append((tmp_path / str(number) / "model.safetensors").read_bytes())
    assert len(set(exported)) == 1

    config = transformers.AutoConfig.from_pretrained(tmp_path / "0")
    kind = getattr(transformers, config.architectures[0])
    torch.manual_seed(0)
    found, usual, again = kind.from_pretrained(tmp_path / "0").state_dict(), kind(config), kind(config)
    drawn = set()
    for (name, expected), other in zip(usual.state_dict().items(), again.state_dict().values(), strict=True):
        assert found[name].eq(0).equal(expected.eq(0)), name
        if expected.equal(other):
            assert found[name].equal(expected), name
        elif expected.numel() > 1000:
            assert found[name].std().item() == pytest.approx(expected.std().item(), rel=0.15), name
            assert "lm_head" in name or found[name].sum().item() not in drawn, name
            drawn.add(found[name].sum().item())


def build_and_train(folder):
    config, alive, peak = config_of("qwen3"), weakref.WeakSet(), 0
    before, unset_like = copy.deepcopy(config), initialising._unset_like

    def counting(tensor):
        nonlocal peak
        alive.add((values := unset_like(tensor)).untyped_storage())
        peak = max(peak, sum(each.nbytes() for each in alive))
        return values

    with patch.object(initialising, "_unset_like", counting):
        model = from_config(config, mesh_of("fsdp=2"), seed=1, **EAGER)
    assert peak == max(weight.numel() for weight in model.parameters()) * 4
    assert config == before
    save_pretrained(model, folder)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder).train()
    (expected := reference(**labelled("unmasked")).loss).backward()
    assert_close(train_step(model, labelled("unmasked")), expected)
    assert_same_gradients(model, reference)

    heads = [from_config(folder, mesh_of("tp=2"), seed=seed, **EAGER).lm_head.weight for seed in (1, 2)]
    assert [head.full_tensor().equal(reference.lm_head.weight) for head in heads] == [True, False]
    for arguments, message in [
        ({"config": {}}, "config=dict"),
        ({"config": config, "seed": 0.5}, "seed=0.5"),
    ]:
        with pytest.raises(ValueError, match=message):
            from_config(mesh=mesh_of("tp=2"), **arguments)
    with (
        patch.object(transformers.Qwen3PreTrainedModel, "_init_weights", lambda *_: None),
        pytest.raises(NotImplementedError, match=r"q_norm\.weight no values"),
    ):
        from_config(config, mesh_of("pp=2"))


def test_a_new_model_is_drawn_a_module_at_a_time_and_trains_as_its_export(ranks, tmp_path):
    ranks(2).run(build_and_train, tmp_path)
