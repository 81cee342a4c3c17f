"""The meshes on which the library is judged beyond tp. Other ports have only the axes that one asks for."""

from itertools import combinations

DEEP = "num_hidden_layers+tie_word_embeddings"

_SINGLES = ("pp=2", "pp=3", "dp=2", "fsdp=2", "fsdp=3", "cp=2", "cp=3", "tp=2,sp=1", "tp=3,sp=1")
_PAIRS = (
    *(f"{first}=2,{second}=2" for first, second in combinations(("pp", "dp", "fsdp", "cp", "tp"), 2)),
    *(f"{axis}=2,tp=2,sp=1" for axis in ("pp", "dp", "fsdp", "cp")),
)
_TRIPLES = ("pp=2,fsdp=2,tp=2", "fsdp=2,cp=2,tp=2")
_WITH_EP = (
    "ep=2",
    "ep=3",
    "pp=2,fsdp=2,ep=2",
    "dp=2,fsdp=2,ep=2",
    "fsdp=4,ep=2",
    "fsdp=2,cp=2,ep=4",
    "fsdp=2,tp=2,ep=4",
    "tp=4,ep=2",
    "cp=2,tp=2,ep=4,sp=1",
)


def full_level(has_experts: bool) -> tuple[str, ...]:
    if has_experts:
        return (*_SINGLES, *_PAIRS, *_WITH_EP, *(f"{mesh},ep=4" for mesh in _TRIPLES))
    return (*_SINGLES, *_PAIRS, *_TRIPLES)


def quick_level(has_experts: bool, has_window: bool) -> tuple[tuple[str, str], ...]:
    """Each axis with the variant that is hardest for it. At cp=3 the heads don't divide, so keys go round."""
    return (
        ("pp=2", DEEP),
        ("dp=2", "base"),
        ("ep=2", "num_experts") if has_experts else ("fsdp=2", "vocab_size"),
        ("cp=2", "sequence_length"),
        ("cp=3", "use_sliding_window" if has_window else "base"),
        ("tp=2,sp=1", "sequence_length"),
    )
