import copy

import pytest
import torch
import torch.distributed as dist

from hyper_parallel import train_step
from tests.models import assert_close, assert_same_gradients, beside, labelled, small_model

BATCH = {"use_cache": False}


def counting_backend():
    """Returns it, and for each graph its numbers of linears and of collectives."""
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        nodes = [node for part in graph.modules() if hasattr(part, "graph") for node in part.graph.nodes]
        calls = [str(node.target) for node in nodes if node.op == "call_function"]
        graphs.append(tuple(sum(word in call for call in calls) for word in ("linear", "hyper_parallel")))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return backend, graphs


def steps_with_compiled_layers(mesh, options, checkpointing=False):
    fields = {"num_hidden_layers": 3, "attention_bias": True, "intermediate_size": 83}
    model, reference = beside(small_model(**fields).train(), mesh, **options)
    backend, graphs = counting_backend()
    if checkpointing:
        model.activation_checkpointing_enable()
    for layer in model.model.layers:
        layer.compile(backend=backend)
    batch = labelled("right-padded") | BATCH
    for _ in range(2):
        (expected := reference(**batch).loss).backward()
        assert_close(train_step(model, batch), expected)
        assert_same_gradients(model, reference)
    assert all(
        each.weight is each._parameters["weight"] for each in model.modules() if hasattr(each, "weight")
    )
    return graphs


def test_all_layers_share_one_graph_with_their_collectives(ranks):
    assert ranks(4).run(steps_with_compiled_layers, "fsdp=2,tp=2", {}) == [[(7, 4)]] * 4


@pytest.mark.parametrize(("mesh", "options"), [("tp=2", {"sp": True}), ("pp=2", {})], ids=str)
def test_compiled_layers_train_on_the_other_axes(ranks, mesh, options):
    for graphs in ranks(2).run(steps_with_compiled_layers, mesh, options):
        assert sum(linears for linears, _ in graphs) >= 7


def test_checkpointed_layers_stay_right(ranks):
    ranks(2).run(steps_with_compiled_layers, "tp=2", {}, True)


def step_of_a_compiled_model(mesh, family):
    model, reference = beside(small_model(family, num_hidden_layers=1).train(), mesh)
    backend, graphs = counting_backend()
    batch = labelled("right-padded") | BATCH | ({"output_router_logits": True} if "moe" in family else {})
    (expected := reference(**batch).loss).backward()
    assert_close(train_step(torch.compile(model, backend=backend), batch), expected)
    assert_same_gradients(model, reference)
    assert sum(linears for linears, _ in graphs) >= 4


@pytest.mark.parametrize(("mesh", "family"), [("fsdp=2", "qwen3"), ("tp=2", "qwen3_moe")])
def test_a_compiled_model_trains(ranks, mesh, family):
    ranks(2).run(step_of_a_compiled_model, mesh, family)


def dropout_in_compiled_layers():
    eager, _ = beside(small_model(num_hidden_layers=1).train(), "tp=2")
    for layer in eager.model.layers:
        layer.self_attn.attention_dropout = 0.5
    eager.set_attn_implementation("eager")
    compiled, (backend, graphs), losses = copy.deepcopy(eager), counting_backend(), []
    for layer in compiled.model.layers:
        layer.compile(backend=backend)
    for model in (eager, compiled):
        torch.manual_seed(dist.get_rank())
        losses.append(train_step(model, labelled("unmasked") | BATCH))
    assert graphs
    assert_close(*losses)
    for found, expected in zip(compiled.parameters(), eager.parameters(), strict=True):
        assert_close(found.grad.to_local(), expected.grad.to_local())


def test_a_compiled_layer_draws_the_masks_of_an_eager_one(ranks):
    ranks(2).run(dropout_in_compiled_layers)
