"""Samples for norms, attention and losses."""

from dataclasses import replace
from functools import partial

from conformance.ports.hyper_parallel.layout_oracle.catalogue.common import LINEAR, Samples
from conformance.ports.hyper_parallel.layout_oracle.samples import Draw, Sample, SampleFunction

_REDUCTIONS = ("mean", "sum", "none")


def _norm(draw: Draw, affine: int) -> Samples:
    batch = draw.choice(["a", "ab", ""])
    draw.size("a")
    width, height = draw.size("w", least=1), draw.size("h", least=1)
    yield Sample(draw.tensor(batch + "W"), (width,), *[draw.tensor("W")] * affine)
    yield Sample(draw.tensor("aHW"), (height, width), eps=1e-3)


def _attention(draw: Draw) -> Samples:
    draw.fix(b=draw.choice([2, 1, 3]), h=draw.choice([3, 1, 2]), e=2)
    for label in "qk":
        draw.size(label, least=1)
    # With an unlike width, the values go to another kernel.
    draw.fix(w=draw.choice([2, 3]))
    key, value = draw.tensor("bhKE"), draw.tensor("bhKw")
    mask = draw.tensor(draw.choice(["b1qK", "qK", "1h1K"]), draw.choice(["signed", "bool"]))
    yield Sample(draw.tensor("bhqE"), key, value, mask, scale=0.5).lets_through(LINEAR, [2])
    yield Sample(draw.tensor("bhQE"), key, value, is_causal=True).lets_through(LINEAR, [2])

    group = draw.choice([2, 3])
    # Heads that the ranks divide, heads whose cut may run through a group, and one head for all.
    for heads, query, shared in [(draw.ranks, "g", "s"), (draw.ranks + 1, "G", "S"), (1, "g", "1")]:
        draw.fix(b=1, g=heads * group, s=heads, q=2, k=2)
        tensors = [draw.tensor(labels) for labels in (f"B{query}qE", f"B{shared}KE", f"B{shared}KE")]
        if shared == "s":
            tensors[1:] = [replace(each, labels="BgKE") for each in tensors[1:]]
        yield Sample(*tensors, enable_gqa=True)

    draw.fix(b=2, h=3, q=5, k=3, w=3)  # the kernel for unlike widths, in every run
    yield Sample(*map(draw.tensor, ("bhqE", "bhKE", "bhKw"))).lets_through(LINEAR, [2])


def _elementwise_loss(draw: Draw) -> Samples:
    x = draw.tensor(draw.labels())
    for reduction in _REDUCTIONS:
        yield Sample(x, x, reduction=reduction)


def _binary_cross_entropy(draw: Draw) -> Samples:
    yield from _elementwise_loss(draw)
    x, weight = draw.tensor("ab"), draw.tensor("b", "positive")
    yield Sample(x, x, **{draw.choice(["pos_weight", "weight"]): weight}).without_gradients()


def _class_loss(draw: Draw) -> Samples:
    draw.size("a")
    classes, rest = draw.size("c", least=2), draw.choice(["", "s"])
    draw.size("s", least=1)
    scores, target = draw.tensor("aC" + rest), draw.tensor("a" + rest, "index", classes)
    yield Sample(scores, target, reduction="sum", ignore_index=1)
    yield Sample(scores, target, reduction="none")
    weight = draw.tensor("C", "positive")
    yield Sample(scores, target, weight, reduction="sum").without_gradients()
    yield Sample(draw.tensor("AC"), draw.tensor("A", "index", classes), ignore_index=1)


def _cross_entropy(draw: Draw) -> Samples:
    yield from _class_loss(draw)
    yield Sample(draw.tensor("aC"), draw.tensor("aC", "positive"), label_smoothing=draw.choice([0.0, 0.25]))


SAMPLES: dict[str, SampleFunction] = {
    "layer_norm": partial(_norm, affine=2),
    "rms_norm": partial(_norm, affine=1),
    "scaled_dot_product_attention": _attention,
    "mse_loss l1_loss smooth_l1_loss huber_loss": _elementwise_loss,
    "binary_cross_entropy_with_logits": _binary_cross_entropy,
    "nll_loss": _class_loss,
    "cross_entropy": _cross_entropy,
}
