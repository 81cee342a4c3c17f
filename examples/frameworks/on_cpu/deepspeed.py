"""Makes DeepSpeed use the CPU, and compile nothing."""

import os

os.environ["DS_ACCELERATOR"] = "cpu"

from deepspeed.comm import torch as backend

# Its all-reduce through shared memory would be compiled at first use. gloo does the same work.
backend.build_shm_op = lambda: None
