"""`train_step` with a classification head, and with a loss function of the user's own."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers

from hyper_parallel import train_step
from tests.models import assert_close, assert_same_gradients, beside, labelled, small_batch, small_model

MESHES = [("tp=2", {"sp": True}), ("fsdp=2", {}), ("cp=2", {}), ("pp=2", {})]


def own_batches(mesh, batches):
    return batches[dist.get_rank() :: 2] if mesh == "fsdp=2" else batches


def classifier(kind, num_labels):
    config = small_model(num_labels=num_labels, pad_token_id=1).config
    torch.manual_seed(0)
    return kind.from_config(config, dtype=torch.float64).eval()


def with_heads(mesh, options):
    inputs, generator = small_batch("right-padded"), torch.Generator().manual_seed(0)
    shape = inputs["input_ids"].shape
    tags = torch.randint(3, shape, generator=generator).where(
        torch.rand(shape, generator=generator) < 0.6, -100
    )
    for kind, num_labels, labels in [
        (transformers.AutoModelForSequenceClassification, 1, torch.tensor([0.5, -100.0, 2.0, 1.0]).double()),
        (transformers.AutoModelForSequenceClassification, 3, torch.tensor([2, 0, 1, 1])),
        (transformers.AutoModelForTokenClassification, 3, tags),
    ]:
        model, reference = beside(classifier(kind, num_labels), mesh, **options)
        whole = {**inputs, "labels": labels}
        (expected := reference(**whole).loss).backward()
        batches = [{name: each[rows] for name, each in whole.items()} for rows in (slice(1), slice(1, 4))]
        assert_close(train_step(model, own_batches(mesh, batches)).double(), expected.double())
        assert_same_gradients(model, reference)
    for bad, words in [(tags + 103, "num_labels=3"), (tags[:, 0], r"the model needs \(4, ")]:
        with pytest.raises(ValueError, match=words):
            train_step(model, whole | {"labels": bad if dist.get_rank() else tags})


def focal_loss(outputs, labels, num_items_in_batch):
    losses = F.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).sum() / num_items_in_batch


def with_a_loss_fn(mesh, options):
    model, reference = beside(small_model(tie_word_embeddings=True), mesh, **options)
    batches = [labelled("right-padded"), labelled("packed")]
    count = sum((batch["labels"][:, 1:] != -100).sum() for batch in batches)
    outputs = [reference(**batch | {"use_cache": False}) for batch in batches]
    expected = sum(
        focal_loss(each, batch["labels"], count) for each, batch in zip(outputs, batches, strict=True)
    )
    expected.backward()
    assert_close(train_step(model, own_batches(mesh, batches), loss_fn=focal_loss).double(), expected)
    assert_same_gradients(model, reference)
    with pytest.raises(ValueError, match=r"label_smoothing=0\.1 can't apply to a loss_fn"):
        train_step(model, batches, loss_fn=focal_loss, label_smoothing=0.1)
    if mesh != "pp=2":
        with pytest.raises(ValueError, match="one number, not shape"):
            train_step(model, batches, loss_fn=lambda outputs, *_, **__: outputs.logits)


@pytest.mark.parametrize("scenario", [with_heads, with_a_loss_fn])
@pytest.mark.parametrize(("mesh", "options"), MESHES, ids=str)
def test_the_step_is_that_of_one_process(ranks, scenario, mesh, options):
    ranks(2).run(scenario, mesh, options)
