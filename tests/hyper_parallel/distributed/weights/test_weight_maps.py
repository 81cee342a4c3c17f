import copy

import pytest
import torch
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)

from hyper_parallel import load_checkpoint, module_replacement, parallelize, save_checkpoint
from tests.models import mesh_of, small_model


@module_replacement
def with_units_reversed(module, module_fqn, context):
    """The same function, from weights of the same names and shapes."""
    made = copy.deepcopy(module)
    for linear, dim in ((made.gate_proj, 0), (made.up_proj, 0), (made.down_proj, 1)):
        linear.weight = torch.nn.Parameter(linear.weight.detach().flip(dim))
    return made


def move_weights(recipe, folder):
    model, full = (
        parallelize(small_model(), mesh_of("fsdp=2"), recipe),
        StateDictOptions(full_state_dict=True),
    )
    whole = get_model_state_dict(model, options=full)
    with pytest.raises(RuntimeError, match=r"Unexpected key.*mlp._hyper_parallel_weights_in_another_form"):
        small_model().load_state_dict(whole)
    set_model_state_dict(model, whole, options=full)
    model.load_state_dict(model.state_dict())
    save_checkpoint(folder, model)
    load_checkpoint(folder, model)


def test_a_plain_model_refuses_a_replacements_other_values_under_its_own_names(ranks, tmp_path):
    entry = f"{{match: '*.mlp', replace_module: {{_target_: {__name__}.with_units_reversed}}}}"
    (recipe := tmp_path / "recipe.yaml").write_text(f"version: 1\nplan_overrides: [{entry}]")
    ranks(2).run(move_weights, recipe, tmp_path / "run")
