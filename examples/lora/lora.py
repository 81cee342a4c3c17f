"""Trains a LoRA adapter on any mesh, and writes it as plain peft loads it.

    torchrun --nproc-per-node 2 lora.py --mesh tp=2 --out adapter

Without --mesh it runs plain peft in one process, and prints the losses that every mesh must follow.
"""

import argparse

import peft
import torch
import transformers

import hyper_parallel

TEXT = "A mesh is a grid of ranks. Each of its axes splits the model, or its rows, in another way. "

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a hub id")
parser.add_argument("--mesh", help="such as tp=2 or pp=2,fsdp=2")
parser.add_argument("--steps", type=int, default=5)
parser.add_argument("--out", default="adapter")
arguments = parser.parse_args()

rows = transformers.AutoTokenizer.from_pretrained(arguments.model)(TEXT * 8, return_tensors="pt").input_ids
rows = rows[0, : 8 * 16].view(8, 16)
if arguments.mesh:
    mesh = hyper_parallel.build_mesh(arguments.mesh)
    model = hyper_parallel.from_pretrained(arguments.model, mesh, dtype="float32")
    for axis in (axis for axis in mesh.mesh_dim_names if axis in ("dp", "fsdp")):  # the others share rows
        rows = rows.tensor_split(mesh[axis].size())[mesh.get_local_rank(axis)]
else:
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype="float32")

torch.manual_seed(0)
model = peft.get_peft_model(
    model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
).train()
optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)
for step in range(1, arguments.steps + 1):
    if arguments.mesh:
        loss = hyper_parallel.train_step(model, {"input_ids": rows, "labels": rows})
    else:
        (loss := model(input_ids=rows, labels=rows).loss).backward()
    optimizer.step()
    optimizer.zero_grad()
    if not arguments.mesh or mesh.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.5f}", flush=True)
model.save_pretrained(arguments.out)
