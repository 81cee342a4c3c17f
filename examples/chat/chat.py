"""Chats with a model that is split over several ranks.

    torchrun --standalone --nproc-per-node 2 examples/chat/chat.py --mesh tp=2

The first rank reads a message from each line of its input, and prints the answer as it grows.
"""

import argparse
import sys

import torch.distributed as dist
from transformers import AutoTokenizer, TextStreamer

import hyper_parallel


def next_message() -> str:
    """The same on all ranks, and empty at the end."""
    line = [sys.stdin.readline().strip() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(line)
    return line[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--mesh", default="tp=2")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    arguments = parser.parse_args()

    mesh = hyper_parallel.build_mesh(arguments.mesh)
    model = hyper_parallel.from_pretrained(arguments.model, mesh, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    config = hyper_parallel.GenerationConfig(
        max_new_tokens=arguments.max_new_tokens,
        eos_token_id=model.generation_config.eos_token_id,
        pad_token_id=None,
        context_parallel_cache="cp" in mesh.mesh_dim_names,
    )
    streamer = (
        TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True) if dist.get_rank() == 0 else None
    )

    messages = []
    while message := next_message():
        messages.append({"role": "user", "content": message})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        tokens = hyper_parallel.generate(model, generation_config=config, streamer=streamer, **prompt)
        answer = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": answer})
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
