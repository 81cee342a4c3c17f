"""The heads that transformers puts on a model type, and the names of their families. Free of torch."""

import enum
from collections.abc import Callable, Mapping
from typing import NamedTuple


class Head(enum.Enum):
    """A type's bare name stands for the first of these that it has."""

    CAUSAL_LM = "CAUSAL_LM", "AutoModelForCausalLM"
    IMAGE_TEXT = "IMAGE_TEXT_TO_TEXT", "AutoModelForImageTextToText"
    SEQ2SEQ = "SEQ_TO_SEQ_CAUSAL_LM", "AutoModelForSeq2SeqLM"
    SPEECH_SEQ2SEQ = "SPEECH_SEQ_2_SEQ", "AutoModelForSpeechSeq2Seq"
    MASKED_LM = "MASKED_LM", "AutoModelForMaskedLM"
    IMAGE_CLASSIFICATION = "IMAGE_CLASSIFICATION", "AutoModelForImageClassification"

    def __init__(self, task: str, auto_class: str) -> None:
        self.table, self.auto_class = f"MODEL_FOR_{task}_MAPPING_NAMES", auto_class

    @property
    def suffix(self) -> str:
        """With a dot, since ids are split at `-`, and a name is also a folder."""
        return f".{self.name.lower()}"

    @property
    def generates(self) -> bool:
        return self not in (Head.MASKED_LM, Head.IMAGE_CLASSIFICATION)


class Named(NamedTuple):
    """`name` is the one spelling that ids, snapshots and rerun lines have."""

    name: str
    head: Head


def family_names(classes_of: Callable[[Head], Mapping[str, str]]) -> dict[str, Named]:
    """By each `TYPE` and `TYPE.HEAD`. `classes_of` gives each type's class. Heads with one class are one."""
    names: dict[str, Named] = {}
    by_class: dict[tuple[str, str], Named] = {}
    for head in Head:
        for model_type, model_class in classes_of(head).items():
            in_full = model_type + head.suffix
            own = Named(in_full if model_type in names else model_type, head)
            names.setdefault(model_type, own)
            names[in_full] = by_class.setdefault((model_type, model_class), own)
    return names
