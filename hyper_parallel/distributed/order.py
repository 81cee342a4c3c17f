"""The steps that split a model. All are checked in this order, and only then applied in this order.

A later step's wrappers run around an earlier one's, so a call of the model goes up the list.
"""

from hyper_parallel.distributed.adapters.steps import SplitAdapters
from hyper_parallel.distributed.checkpoint.steps import CollectiveExports
from hyper_parallel.distributed.common.plan import Step
from hyper_parallel.distributed.context_parallel.steps import ContextParallel
from hyper_parallel.distributed.data_parallel.steps import DataParallel
from hyper_parallel.distributed.encoder_parallel.steps import EncoderParallel
from hyper_parallel.distributed.expert_parallel.steps import ExpertParallel
from hyper_parallel.distributed.pipeline_parallel.steps import PipelineParallel, RelayStages, SyncTiedWeights
from hyper_parallel.distributed.split_model.steps import (
    DistributeWeights,
    GuardCalls,
    GuardWeights,
    PrepareCompiling,
    PrepareModel,
    SeedRandomStreams,
)
from hyper_parallel.distributed.tensor_parallel.steps import TensorParallel, ValidateRecipe
from hyper_parallel.distributed.training.steps import SplitLoss

STEPS: tuple[type[Step], ...] = (
    # Which weights a rank holds.
    PrepareModel,
    PipelineParallel,
    DistributeWeights,
    # What it computes with them.
    ContextParallel,  # inside tp, which under sp joins an attention block's tokens first
    ExpertParallel,
    TensorParallel,
    SplitLoss,
    RelayStages,
    EncoderParallel,  # outside the relay, which calls only the base model on all stages but the last
    SeedRandomStreams,
    # What runs around that.
    DataParallel,
    PrepareCompiling,
    SyncTiedWeights,  # outside `fully_shard`, which hides the weights that have the gradients
    GuardCalls,
    GuardWeights,  # after `fully_shard`, which makes parameters of its own
    SplitAdapters,  # as if they were added to the finished model
    CollectiveExports,
    ValidateRecipe,  # only checks, and runs the model for that, so the cheap refusals come first
)
