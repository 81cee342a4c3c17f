"""Fine-tunes a language model with the Trainer, on Python's own manual.

torchrun --nproc-per-node 2 train.py --mesh tp=2 --steps 10
torchrun --nproc-per-node 2 train.py --mesh fsdp=2 --steps 20 --resume
"""

import argparse
import math
from pydoc_data.topics import topics

import transformers

import hyper_parallel

ROWS, LENGTH = 4, 32

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--mesh", default="tp=2")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--output", default="tuned")
parser.add_argument("--resume", action="store_true")
options = parser.parse_args()

mesh = hyper_parallel.build_mesh(options.mesh)
model = hyper_parallel.from_pretrained(options.model, mesh, dtype="float32")
tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
ids = tokenizer(topics["specialnames"], verbose=False).input_ids
rows = [ids[start : start + LENGTH] for start in range(0, len(ids) - LENGTH, LENGTH)]
data = [{"input_ids": row, "labels": row} for row in rows]

replicas = math.prod(mesh[axis].size() for axis in ("dp", "fsdp") if axis in mesh.mesh_dim_names)
args = transformers.TrainingArguments(
    options.output,
    per_device_train_batch_size=ROWS // replicas,  # so that a step has the same rows on every mesh
    max_steps=options.steps,
    lr_scheduler_type="constant",
    logging_steps=1,
)
trainer = hyper_parallel.Trainer(
    model, args, train_dataset=data[8:], eval_dataset=data[:8], processing_class=tokenizer
)
trainer.train(resume_from_checkpoint=options.resume)
trainer.evaluate()
trainer.save_model()
