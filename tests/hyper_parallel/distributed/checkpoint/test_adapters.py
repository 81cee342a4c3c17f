import json
import zlib

import pytest
import torch
from safetensors.torch import load_file

from hyper_parallel import parallelize, save_pretrained
from tests.hyper_parallel.distributed.checkpoint.splitting import assert_identical, split, whole_model
from tests.models import mesh_of
from tests.running import ROOT


def adapted(model, way, **options):
    """With values that depend only on the weights' names."""
    import peft  # here, so that ranks which run other tests don't pay for it

    config = peft.LoraConfig(r=2, **{"target_modules": ["q_proj", "down_proj"]} | options)
    if way == "wrapper":
        model = peft.get_peft_model(model, config)
    else:
        model.add_adapter(config)
    for name, weight in model.named_parameters():
        if "lora_" in name:
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            weight.data[...] = torch.randn(weight.shape, generator=generator, dtype=weight.dtype)
    return model


def export(folder, mesh, way, when, options):
    if when == "after":
        model = adapted(split(whole_model(), mesh), way, **options)
    else:
        model = adapted(whole_model(), way, **options)
        split(model.get_base_model() if way == "wrapper" else model, mesh)
    model.save_pretrained(folder)


def adapter_in(folder):
    config = json.loads((folder / "adapter_config.json").read_text())
    return load_file(folder / "adapter_model.safetensors"), sorted(config["target_modules"])


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("mesh", "way", "when", "options"),
    [
        ("pp=2", "wrapper", "after", {}),
        ("pp=2", "wrapper", "after", {"modules_to_save": ["lm_head"]}),
        ("pp=2", "wrapper", "before", {}),
        ("pp=2", "add_adapter", "after", {}),
        ("pp=2", "add_adapter", "before", {}),
        ("fsdp=2", "wrapper", "before", {}),
        ("tp=2", "add_adapter", "after", {}),
        ("fsdp=2", "add_adapter", "before", {"modules_to_save": ["lm_head"]}),
    ],
)
def test_an_adapters_export_is_the_plain_models(ranks, tmp_path, mesh, way, when, options):
    (tmp_path / "README.md").write_text("My notes.")
    ranks(2).run(export, tmp_path, mesh, way, when, options)
    adapted(whole_model(), way, **options).save_pretrained(tmp_path / "plain")
    found, expected = adapter_in(tmp_path), adapter_in(tmp_path / "plain")
    assert_identical(found[0], expected[0])
    assert found[1] == expected[1]
    assert "My notes." in (tmp_path / "README.md").read_text()


def test_an_adapter_on_all_linears_of_all_stages_loads_in_a_plain_model(ranks, tmp_path):
    import peft

    ranks(2).run(export, tmp_path, "pp=2", "wrapper", "after", options := {"target_modules": "all-linear"})
    found = peft.PeftModel.from_pretrained(whole_model(), tmp_path)
    assert_identical(found.state_dict(), adapted(whole_model(), "wrapper", **options).state_dict())


def export_what_no_plain_model_has(folder):
    fused = parallelize(whole_model(), mesh_of("pp=2"), ROOT / "examples/recipes/fused.yaml")
    with pytest.raises(NotImplementedError, match=r"wraps .*qkv_proj.weight, which the recipe made"):
        adapted(fused, "add_adapter", target_modules=["qkv_proj"]).save_pretrained(folder)


def test_an_adapter_that_fits_no_plain_model_is_refused(ranks, tmp_path):
    ranks(2).run(export_what_no_plain_model_has, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_model_is_not_exported_under_an_older_adapter(tmp_path):
    (model := adapted(whole_model(), "wrapper")).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="holds an adapter, which transformers would load on top"):
        save_pretrained(model.merge_and_unload(), tmp_path)
