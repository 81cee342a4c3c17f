"""The format of a recipe.yaml."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field


class _Closed(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class _Override(_Closed):
    match: str
    when: Literal["tp"] = "tp"
    # A class that each matched module must be of: its name, or its dotted path.
    module_type: str | None = None
    # For a module that only some of a family's classes have.
    optional: bool = False


class Attention(_Override):
    style: Literal["attention"]
    query: str = "q_proj"
    key: str = "k_proj"
    value: str = "v_proj"
    output: str = "o_proj"
    shared: tuple[str, ...] = ()


class Mlp(_Override):
    # Under `moe` the other keys describe the shared expert, and any matched module that has no experts.
    style: Literal["mlp", "moe"]
    inputs: tuple[str, ...] = ("gate_proj", "up_proj")
    output: str = "down_proj"
    shared: tuple[str, ...] = ()


class Embedding(_Override):
    style: Literal["embedding"]


class Head(_Override):
    style: Literal["head"]


Override = Annotated[Attention | Mlp | Embedding | Head, Field(discriminator="style")]
STYLES: dict[str, type[_Override]] = {
    "attention": Attention,
    "mlp": Mlp,
    "moe": Mlp,
    "embedding": Embedding,
    "head": Head,
}


def entry_name(index: int, match: object) -> str:
    return f"plan_overrides.{index}" + (f" ({match!r})" if isinstance(match, str) else "")


class Recipe(_Closed):
    version: Literal[1] = 1
    plan_overrides: tuple[Override, ...]
    # The dotted path of an EncoderParallelAdapterSpec.
    encoder: str | None = None
