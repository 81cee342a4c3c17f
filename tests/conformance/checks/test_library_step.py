from tests.running import run_pytest

PORTS = """
from conformance.ports.library import LibraryPort


class DropsTheSmoothing(LibraryPort):
    def train_with_own_step(self, model, batches, label_smoothing, **options):
        return super().train_with_own_step(model, batches, **options)


class AveragesTheBatchesMeans(LibraryPort):
    def train_with_own_step(self, model, batches, **options):
        right = super().train_with_own_step(model, batches, **options)
        model.zero_grad()
        for batch in batches:
            super().train_with_own_step(model, [batch], **options)
        for weight in model.parameters():
            weight.grad /= len(batches)
        return right
"""


def test_faults_in_the_librarys_own_step_are_caught(tmp_path):
    (tmp_path / "ports.py").write_text(PORTS)
    run = run_pytest(
        "--hp-family qwen3 --hp-variant base --hp-mesh fsdp=2 --hp-check backward "
        "--hp-port ports.py:DropsTheSmoothing --hp-port ports.py:AveragesTheBatchesMeans",
        cwd=tmp_path,
    )
    in_loss = run.only(port="ports.py:DropsTheSmoothing")["finding"]
    in_gradients = run.only(port="ports.py:AveragesTheBatchesMeans")["finding"]
    assert in_loss["where"] == "loss"
    assert "train_with_own_step" in in_loss["message"]
    assert "first wrong gradient" in in_gradients["message"]
