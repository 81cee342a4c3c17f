"""The Qwen2.5-VL tower shared by two ranks, beside each rank running all of it. Then the planner alone.

    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 benchmarks/vision_tower.py

A run is a `train_step`, with the sum of the shared tower's gradients. The decoder is tiny.
"""

import argparse
import copy
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from side_by_side import compare, show, start
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

import hyper_parallel
from hyper_parallel.distributed.encoder_parallel.planner import plan_segments
from hyper_parallel.models.qwen2_5_vl.adapter import ENCODER

TOWER = {"depth": 4, "hidden_size": 384, "intermediate_size": 1024, "num_heads": 6, "out_hidden_size": 64}
TEXT = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
ROPE = {"rope_type": "default", "mrope_section": [4, 6, 6]}
# Each image's height and width in patches.
BATCHES = {
    "a mixed batch": [(36, 32), (24, 32), (24, 20), (16, 24), (16, 16), (8, 12)],
    "one large image": [(56, 56)],
}


def batch_of(sizes: list[tuple[int, int]], image_token: int) -> dict[str, Tensor]:
    grids = torch.tensor([(1, *size) for size in sizes])
    ids = torch.tensor(
        [[token for height, width in sizes for token in [image_token] * (height * width // 4) + [0]]]
    )
    pixels = torch.randn(int(grids.prod(1).sum()), 1176)
    kinds = (ids == image_token).int()
    return {
        "input_ids": ids,
        "labels": ids,
        "pixel_values": pixels,
        "image_grid_thw": grids,
        "mm_token_type_ids": kinds,
    }


def step(model: Any, batch: dict[str, Tensor]) -> Tensor:
    model.zero_grad()
    return hyper_parallel.train_step(model, batch)


def with_a_replicated_tower(model: Any, mesh: DeviceMesh) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        (recipe := Path(folder, "recipe.yaml")).write_text("plan_overrides: []")
        return hyper_parallel.parallelize(model, mesh, recipe)


def planning_seconds(model: Any, images: int) -> float:
    adapter, sides = ENCODER.bind(model), 2 * torch.randint(1, 6, (images, 2))
    grids = torch.cat([torch.ones(images, 1, dtype=torch.long), sides], 1)
    patches = int(grids.prod(1).sum())
    batch = {
        "pixel_values": torch.empty(patches, 1176, device="meta"),
        "image_grid_thw": grids,
        "input_ids": torch.full((1, patches // 4), model.config.image_token_id),
    }
    started = time.perf_counter()
    plan_segments(
        adapter.parse_images(batch), 8, cost=adapter.cost, encoder_cp=2, alignment=adapter.patch_alignment
    )
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, mesh = parser.parse_args().rounds, start()
    config = transformers.Qwen2_5_VLConfig(
        vision_config=TOWER | {"fullatt_block_indexes": [3]},
        text_config=TEXT
        | {
            "num_key_value_heads": 2,
            "vocab_size": 64,
            "rope_parameters": ROPE,
            "bos_token_id": None,
            "eos_token_id": None,
        },
        image_token_id=1,
    )
    plain = transformers.Qwen2_5_VLForConditionalGeneration(config)
    models = {"replicated": with_a_replicated_tower(copy.deepcopy(plain), mesh)} | {
        f"encoder_cp={size}": hyper_parallel.parallelize(copy.deepcopy(plain), mesh, encoder_cp=size)
        for size in (1, 2)
    }
    for name, sizes in BATCHES.items():
        batch = batch_of(sizes, config.image_token_id)
        sides = {side: partial(step, model, batch) for side, model in models.items()}
        expected, *others = (run() for run in sides.values())  # the warm-up shows that all do the same work
        torch.testing.assert_close(others, [expected] * 2, rtol=1e-4, atol=0)
        show(name)
        compare(sides, ["replicated"], rounds)
    for images in (1_000, 10_000, 100_000) if dist.get_rank() == 0 else ():
        show(f"planning {images} images: {min(planning_seconds(plain, images) for _ in range(3)):.3f} s")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
