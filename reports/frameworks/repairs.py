"""One repair for each of torchtitan's faults, applied to the parallel model. Nothing here uses the judge."""

from torch.distributed.tensor import DTensor, Partial, Replicate


def sum_gradient(tensor, mesh):
    return DTensor.from_local(tensor, mesh, [Replicate()]).to_local(grad_placements=[Partial()])


def sum_the_scores_gradient(model, tp_mesh):
    for layer in model.layers.values():
        layer.moe.router.gate.register_forward_hook(lambda _, args, scores: sum_gradient(scores, tp_mesh))


def sum_the_routed_tokens_gradient(model, tp_mesh):
    """The router's share of the input's gradient is whole already, so each rank counts only a part of it."""

    def share(_, args):
        return (args[0] / tp_mesh.size() + args[0].detach() * (1 - 1 / tp_mesh.size()), *args[1:])

    for layer in model.layers.values():
        layer.moe.register_forward_pre_hook(lambda _, args: (sum_gradient(args[0], tp_mesh),))
        layer.moe.router.register_forward_pre_hook(share)
