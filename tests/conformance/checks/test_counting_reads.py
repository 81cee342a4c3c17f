import torch
import transformers

import conformance
from conformance.ports.library import LibraryPort


class LoadsOnlyFloat32(LibraryPort):
    def checkpoint_promises(self):
        return ["reads_own_shards"]

    def build_from_folder(self, folder, mesh):
        if transformers.AutoConfig.from_pretrained(folder).dtype != torch.float32:
            raise NotImplementedError("float32 only")
        return super().build_from_folder(folder, mesh)


def test_a_port_may_decline_the_second_dtype():
    (case,) = conformance.assert_conforms(
        LoadsOnlyFloat32, "qwen3", mesh="tp=2", variants="base", checks="checkpoint", dtype="float32"
    )
    (note,) = case["notes"]
    assert case["status"] == "passed"
    assert note.startswith("no reads were counted")
    assert note.endswith("float32 only")
