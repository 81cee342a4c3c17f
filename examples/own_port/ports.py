from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def split_mlps(model, mesh):
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer.mlp, mesh["tp"], plan)
    return model
