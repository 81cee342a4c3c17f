"""Direct exchanges beside torch's profiler."""

import subprocess
import sys

from tests.running import environment

SCRIPT = """
import torch
import torch.distributed as dist
from hyper_parallel.core.direct import exchanging_directly, from_each_rank

dist.init_process_group("gloo")
own = torch.tensor([float(dist.get_rank())])
with exchanging_directly():
    for _ in range(40):
        with torch.profiler.profile(profile_memory=True):
            from_each_rank(own, dist.group.WORLD)
        assert torch.cat(from_each_rank(own, dist.group.WORLD)).tolist() == [0, 1]
dist.barrier()
dist.destroy_process_group()
"""


def test_no_receive_outlives_a_profile(tmp_path):
    (tmp_path / "profiled.py").write_text(SCRIPT)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    # glibc then unmaps what the profile frees, so that a late write crashes.
    variables = environment(MALLOC_MMAP_THRESHOLD_="4096", MALLOC_PERTURB_="165")
    command = [*launcher, "--nproc-per-node=2", tmp_path / "profiled.py"]
    run = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=180)
    assert run.returncode == 0, run.stderr[-2000:]
