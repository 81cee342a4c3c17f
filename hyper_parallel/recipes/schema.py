"""The format of a recipe.yaml."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveInt,
    Tag,
    model_validator,
)

Axis = Literal["tp", "sp", "cp", "ep", "encoder_cp", "fsdp", "dp", "pp"]
Loss = Literal["causal", "causal_on_whole_logits", "mean_over_next_labels", "mean_over_labels", "other"]


class _Closed(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Target(BaseModel):
    """The dotted path of a function, which is imported and run. The other keys are its arguments."""

    model_config = ConfigDict(extra="allow", frozen=True)
    __pydantic_extra__: dict[str, JsonValue]

    path: str = Field(alias="_target_")

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class Entry(_Closed):
    match: str
    when: Axis | None = None
    # A class that each matched module must be of: its name, or its dotted path.
    module_type: str | None = None
    # For a module that only some of a family's classes have.
    optional: bool = False
    replace_module: Target | None = None
    local_compute_fn: Target | None = None


class Unsplit(Entry):
    @model_validator(mode="after")
    def _does_something(self) -> Self:
        if not self.replace_module and not self.local_compute_fn:
            raise ValueError(
                f"it needs the key 'style', with one of {', '.join(STYLES)}, "
                "or else layouts, replace_module or local_compute_fn"
            )
        return self


class LaidOut(Entry):
    # By parameter: for each of its dimensions, tp or None.
    layouts: dict[str, tuple[Literal["tp", "None"] | None, ...]]


class Attention(Entry):
    style: Literal["attention"]
    query: str = "q_proj"
    key: str = "k_proj"
    value: str = "v_proj"
    # For a block without `query`.
    fused: str = "qkv_proj"
    output: str = "o_proj"
    shared: tuple[str, ...] = ()
    per_head: tuple[str, ...] = ()
    gated: bool = False


class Heads(Entry):
    style: Literal["heads"]
    query_heads: str = "num_heads"
    key_heads: str | None = None
    by_query: tuple[str, ...] = ()
    by_key: tuple[str, ...] = ()
    fused: dict[str, tuple[str, ...]] = {}
    output: str = "o_proj"
    shared: tuple[str, ...] = ()


class Mlp(Entry):
    # Under `moe` the other keys describe the shared expert, and any matched module that has no experts.
    style: Literal["mlp", "moe"]
    inputs: tuple[str, ...] = ("gate_proj", "up_proj")
    # For a block without `inputs`.
    fused: str = "gate_up_proj"
    output: str = "down_proj"
    shared: tuple[str, ...] = ()


class Sliced(Entry):
    style: Literal["sliced"]
    inputs: tuple[str, ...] = Field(min_length=1)
    output: str
    # The numbers of query and key heads. Without them, each input feature of `output` is a unit.
    heads: tuple[int, int] | None = None
    # By part or parameter: its runs of rows, each with whose they are and with its share of the length.
    rows: dict[str, tuple[tuple[Literal["query", "key", "all"], PositiveInt], ...]]
    dims: dict[str, int] = {}
    sizes: dict[str, str] = {}
    shared: tuple[str, ...] = ()
    across: tuple[str, ...] = ()
    head_inputs: dict[str, NonNegativeInt] = {}


class Columns(Entry):
    style: Literal["columns"]


class Experts(Entry):
    style: Literal["experts"]


class Embedding(Entry):
    style: Literal["embedding"]


class Head(Entry):
    style: Literal["head"]


STYLES: dict[str, type[Entry]] = {
    "attention": Attention,
    "heads": Heads,
    "mlp": Mlp,
    "moe": Mlp,
    "embedding": Embedding,
    "head": Head,
    "sliced": Sliced,
    "columns": Columns,
    "experts": Experts,
}
KINDS: dict[str, type[Entry]] = {kind.__name__: kind for kind in STYLES.values()}
KINDS |= {"LaidOut": LaidOut, "Unsplit": Unsplit}


def _kind_of(entry: Any) -> str:
    if isinstance(entry, Entry):
        return type(entry).__name__
    if isinstance(entry, dict) and "style" in entry:
        return STYLES[entry["style"]].__name__ if entry["style"] in list(STYLES) else "unknown"
    return "LaidOut" if isinstance(entry, dict) and "layouts" in entry else "Unsplit"


Override = Annotated[
    Annotated[Attention, Tag("Attention")]
    | Annotated[Heads, Tag("Heads")]
    | Annotated[Mlp, Tag("Mlp")]
    | Annotated[Embedding, Tag("Embedding")]
    | Annotated[Head, Tag("Head")]
    | Annotated[Sliced, Tag("Sliced")]
    | Annotated[Columns, Tag("Columns")]
    | Annotated[Experts, Tag("Experts")]
    | Annotated[LaidOut, Tag("LaidOut")]
    | Annotated[Unsplit, Tag("Unsplit")],
    Discriminator(_kind_of),
]


def entry_name(index: int, match: object) -> str:
    return f"plan_overrides.{index}" + (f" ({match!r})" if isinstance(match, str) else "")


class Recipe(_Closed):
    version: Literal[1] = 1
    plan_overrides: tuple[Override, ...]
    # The dotted path of an EncoderParallelAdapterSpec. It applies to a model that has the spec's subtrees.
    encoder: str | None = None
    # Globs for towers that take a stack of images. Each tp rank runs some of the images.
    shared_towers: tuple[str, ...] = ()
    # Globs for the modules that fsdp gathers on their own. By default, the decoder's layers.
    fsdp_units: tuple[str, ...] | None = None
    # Globs for the modules that some calls skip. Needs `fsdp_units`.
    conditional: tuple[str, ...] = ()
    # By a glob for modules: how many levels above them a module reads their weights without calling them.
    read_from_above: dict[str, PositiveInt] = {}
    # Globs for the parts of the layers that every cp rank runs on all tokens.
    whole_sequence: tuple[str, ...] = ()
    # By an axis that the recipe is not for: why.
    refuses: dict[Literal["tp", "sp", "cp", "pp"], str] = {}
    loss: Loss = "causal"
    # For pp: the length of the tuple that a layer returns, or 0 for the hidden states alone.
    layer_outputs: NonNegativeInt = 0

    @model_validator(mode="after")
    def _places_conditional_modules(self) -> Self:
        if self.conditional and self.fsdp_units is None:
            raise ValueError("conditional needs fsdp_units, which may be empty")
        return self
