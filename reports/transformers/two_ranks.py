"""What the confirmations share. Only torch and transformers: nothing here comes from the harness."""

import multiprocessing
import os
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.distributed import DistributedConfig

TP = {"tp_size": 2}
FSDP = {"fsdp_size": 2}
EP = {"tp_size": 2, "ep_size": 2}
SMALL = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "num_hidden_layers": 2,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
# Everything is float32. Rounding makes relative errors near 1e-6.
WRONG = 1e-3
_SECONDS = 90


def load(model_type: str, mesh: dict, fields: dict, **options):
    """One checkpoint with random weights, loaded twice: whole, and split over the mesh."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **(SMALL | fields)))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim > 1:
                weight.normal_(0, weight[0].numel() ** -0.5)
            else:
                weight.normal_(0 if name.endswith("bias") else 1, 0.3)
    folder = tempfile.mkdtemp(dir=".") if dist.get_rank() == 0 else None
    dist.broadcast_object_list(shared := [folder])
    if dist.get_rank() == 0:
        model.save_pretrained(folder)
    dist.barrier()
    whole = AutoModelForCausalLM.from_pretrained(shared[0], **options)
    config = DistributedConfig(**mesh)
    return whole, AutoModelForCausalLM.from_pretrained(shared[0], distributed_config=config, **options)


def tokens(seed: int = 0) -> torch.Tensor:
    return torch.randint(3, 90, (2, 12), generator=torch.Generator().manual_seed(seed))


def error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """Relative to the largest element, on the worse rank."""
    found = found.full_tensor() if isinstance(found, DTensor) else found
    size = ((found - expected).abs().max() / expected.abs().max().clamp(min=1e-4)).detach()
    size = size.nan_to_num(float("inf"))
    dist.all_reduce(size, dist.ReduceOp.MAX)
    return size.item()


@torch.no_grad()
def logits_error(whole, split) -> float:
    return error(split(tokens()).logits, whole(tokens()).logits)


def wrong_weights(whole, split) -> list[str]:
    found = split.state_dict()
    return [name for name, weight in whole.state_dict().items() if error(found[name], weight) > 0]


def wrong_gradients(whole, split, batches: int = 1, **options) -> dict[str, float]:
    for model in (whole, split):
        model.zero_grad()
        for ids in map(tokens, range(batches)):
            model(ids, labels=ids, **options).loss.backward()
    found = dict(split.named_parameters())
    errors = {
        name: error(found[name].grad, weight.grad)
        for name, weight in whole.named_parameters()
        if weight.grad is not None
    }
    return {name: round(size, 3) for name, size in errors.items() if size > WRONG}


def raises(text: str, function: Callable, *arguments) -> str:
    """Requires an error that says `text`. Returns it, with the innermost line of transformers."""
    try:
        function(*arguments)
    except Exception as caught:
        if text not in str(caught):
            raise
        package = Path(transformers.__file__).parent
        frames = traceback.extract_tb(caught.__traceback__)
        *_, last = (frame for frame in frames if Path(frame.filename).is_relative_to(package))
        return f"{Path(last.filename).name}:{last.lineno}: {str(caught).splitlines()[0][:120]}"
    raise AssertionError(f"nothing raised {text!r}")


def show(*evidence: object) -> None:
    if dist.get_rank() == 0:
        print("   ", *evidence, flush=True)


def holds(confirmation: Callable[[], None]) -> bool:
    """Runs it on two forked ranks, and says whether both came to its end."""
    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=_rank, args=(confirmation, rank, folder)) for rank in range(2)]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + _SECONDS
        for process in ranks:
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
            process.join()
        return all(process.exitcode == 0 for process in ranks)


def _rank(confirmation: Callable[[], None], rank: int, folder: str) -> None:
    os.chdir(folder)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    store = dist.FileStore(str(Path(folder, "store")), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=30))
    confirmation()
    dist.barrier()
