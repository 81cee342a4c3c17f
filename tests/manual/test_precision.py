import pytest
import torch
import transformers

import hyper_parallel
from tests.manual.pages import run_python
from tests.models import labelled, small_model


def follow_the_page(folder):
    batch = labelled("unmasked")
    names = {"torch": torch, "transformers": transformers, "hyper_parallel": hyper_parallel}
    names |= {"path_or_id": folder, "steps": [[batch]] * 3, "batch": batch, "backend": "aot_eager"}
    names = run_python("precision", **names)
    losses = [names["loss"].item(), run_python("precision", 1, **names)["loss"].item()]
    names = run_python("precision", 2, **names)
    eager = hyper_parallel.train_step(names["model"], batch)
    assert run_python("precision", 3, **names)["loss"].item() == pytest.approx(eager.item(), rel=1e-6)
    return losses


def test_precision(ranks, tmp_path):
    small_model().bfloat16().save_pretrained(tmp_path)
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32").train()
    optimizer, expected = torch.optim.AdamW(reference.parameters(), lr=1e-3), []
    for _ in range(3):
        (loss := reference(**labelled("unmasked")).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    for loss in ranks(2).run(follow_the_page, str(tmp_path))[0]:
        assert expected[0] - loss == pytest.approx(expected[0] - expected[2], rel=0.05)
