import copy
import sys
import types
from collections import OrderedDict

import pytest
import yaml
from torch import nn

import hyper_parallel
from tests.manual.pages import blocks, run_python
from tests.models import assert_close, labelled, mesh_of, small_model

WHOLE, HEADS, LAYOUTS, REPLACEMENT, COMPUTE = blocks("recipes", "yaml")


class Adapted(nn.Module):
    def __init__(self, module, rank):
        super().__init__()
        self.inner, self.rank = module, rank

    def forward(self, hidden):
        return self.inner(hidden)


def swiglu(module, hidden, *, limit):
    return module.down_proj(module.act_fn(module.gate_proj(hidden)) * module.up_proj(hidden).clamp(max=limit))


def with_plain_ffns():
    model = small_model()
    for layer in model.model.layers:
        ffn = OrderedDict(fc1=layer.mlp.up_proj, act=nn.GELU(), fc2=layer.mlp.down_proj)
        ffn["fc1"].bias = nn.Parameter(ffn["fc1"].weight[:, 0].clone())
        layer.mlp = nn.Sequential(OrderedDict(ffn=nn.Sequential(ffn)))
    return model


def with_linear_attention():
    return small_model("qwen3_5")


def split_beside_the_reference(recipe, build):
    """The parameters of which this rank holds a part, and the adapters' ranks."""
    package = types.ModuleType("my_package")
    defined = run_python("recipes", hyper_parallel=hyper_parallel, Adapted=Adapted)
    vars(package).update(with_adapter=defined["with_adapter"], swiglu=swiglu)
    reference, batch = build(), labelled("right-padded")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "my_package", package)
        model = hyper_parallel.parallelize(copy.deepcopy(reference), mesh_of("tp=2"), recipe)
    assert_close(model(**batch).loss, reference(**batch).loss)
    split = [name for name, weight in model.named_parameters() if weight.to_local().shape != weight.shape]
    return " ".join(split), [each.rank for each in model.modules() if isinstance(each, Adapted)]


def applied(ranks, folder, text, build=small_model):
    entries = yaml.safe_load(text)
    (recipe := folder / "recipe.yaml").write_text(
        text if isinstance(entries, dict) else yaml.safe_dump({"plan_overrides": entries})
    )
    return ranks(2).run(split_beside_the_reference, recipe, build)[0]


@pytest.mark.parametrize(
    ("text", "build", "split"),
    [
        (WHOLE, small_model, "self_attn.qkv_proj.weight"),
        (HEADS, with_linear_attention, "linear_attn.in_proj_qkv.weight"),
        (LAYOUTS, with_plain_ffns, "ffn.fc1.bias"),
        (COMPUTE, small_model, "mlp.down_proj.weight"),
    ],
    ids=["whole", "heads", "layouts", "compute"],
)
def test_an_example_splits_its_module_and_keeps_the_loss(ranks, tmp_path, text, build, split):
    assert split in applied(ranks, tmp_path, text, build)[0]


def test_the_factory_gets_the_entrys_argument(ranks, tmp_path):
    assert applied(ranks, tmp_path, REPLACEMENT)[1] == [4, 4]
