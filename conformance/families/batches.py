"""Batches with the conditions that real faults need. Each data shard gets rows of its own."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformance.families import features
from conformance.families.heads import Head
from conformance.families.image_layouts import draw_images, placeholder_id, tower_config
from conformance.families.image_marks import cross_attention_mask, delimited
from conformance.families.reference import has_experts, reference_config
from conformance.families.signals import draw_signal, stretched
from conformance.families.signatures import (
    class_count,
    is_decoder_only,
    is_encoder_decoder,
    main_input,
    takes,
)
from conformance.families.subject import PIXEL_ARGUMENTS, ImageInputs, Subject
from conformance.families.weights import draw, seeded
from conformance.importing import load_object

IGNORED = -100
_ROWS = 4
# The unmasked batch is long enough to hold every token of a small vocabulary.
_LENGTHS = {
    "unmasked": 28,
    "shorter unmasked": 16,
    "left-padded": 12,
    "right-padded": 16,
    "packed": 20,
    "prompts": 8,
    "other prompts": 8,
    "one-token": 4,
    "far": 16,
    "near": 16,
    "prompt-masked": 12,
    "partly unlabelled": 12,
    "labels alone": 12,
}
_UNPADDED = ("unmasked", "shorter unmasked", "prompt-masked", "partly unlabelled", "labels alone")
# A decoder's rows are longer by this, so that no mix-up of its mask and the encoder's goes unseen.
_DECODER_SURPLUS = 4
# A classifier's batches, and their rows.
_IMAGE_ROWS = {"images": 4, "more images": 8}
# bfloat16 holds whole numbers only up to 256, and float16 up to 2048.
_FAR_POSITION = 4001
_USERS_BATCHES = ("first", "second")

# Each row's images, as (height, width) in the blocks of patches that make one decoder token.
ImageSet = tuple[tuple[tuple[int, int], ...], ...]
IMAGE_SETS: dict[str, ImageSet] = {
    "no image": ((), ()),
    "one image": ((), ((2, 3),)),
    "two images": (((1, 1),), ((3, 2),)),
    "mixed images": (((1, 2), (5, 3), (1, 1)), (), ((2, 2), (1, 3), (3, 1))),
    "a video": (((3, 3),), ()),
    "one tiny image": (((1, 1),), ()),
    # Its tokens lie across the middle of the row, where cp cuts.
    "one huge image among small ones": (((1, 1), (6, 5), (1, 2)), ((1, 1), (2, 1), (1, 1), (1, 1))),
    "a video and an image": (((3, 3),), ((2, 1),)),
}
# Fewer and smaller, since a discovered model may spend many tokens on an image, and none is cut up.
_DISCOVERED_IMAGE_SETS: dict[str, ImageSet] = {
    **{name: IMAGE_SETS[name] for name in ("no image", "one image", "two images")},
    "mixed images": (((1, 2), (3, 2), (1, 1)), (), ((2, 3),)),
}
_ON_ODD_SHARDS = {"one image": "no image", "a video and an image": "two images"}


@dataclass
class Batch:
    """`real` marks the positions that are no padding. A model with a head has `targets` for some of them.

    Of an encoder-decoder, these are the decoder's positions, and of a classifier the rows.
    """

    inputs: dict[str, Any]
    real: Tensor | None
    targets: Tensor | None
    shifts_labels: bool = True

    @property
    def labels(self) -> Tensor | None:
        """For `labels=`, which a decoder shifts. A pad's prediction of the first real token is left out."""
        if self.targets is None or not self.shifts_labels:
            return self.targets
        return self.targets.roll(1, dims=1)

    @property
    def pixels(self) -> Tensor | None:
        names = (*PIXEL_ARGUMENTS, "pixel_values_videos")
        return next((self.inputs[name] for name in names if name in self.inputs), None)

    def at_real_positions(self, tensor: Tensor) -> Tensor:
        fits = self.real is not None and tensor.shape[: self.real.ndim] == self.real.shape
        return tensor[self.real] if fits else tensor


def batch_names(subject: Subject) -> list[str]:
    if subject.family.batch_builder:
        return list(_USERS_BATCHES)
    if subject.family.head is Head.IMAGE_CLASSIFICATION:
        return list(_IMAGE_ROWS)
    names = ["one-token"] * has_experts(subject) + ["unmasked", "left-padded", "right-padded"]
    names += ["packed"] * is_decoder_only(subject)
    if (asked := [name for name in names if is_asked(subject, name)]) != names:
        asked.insert(asked.index("unmasked") + 1, "shorter unmasked")  # so that there are some to accumulate
    return asked + ["mixed images"] * subject.trains_on_images


def is_asked(subject: Subject, batch: str) -> bool:
    if subject.family.head is Head.IMAGE_CLASSIFICATION and batch in features.OF_BATCH:
        return False
    if batch in ("packed", "far") and not is_decoder_only(subject):  # they are made of position_ids
        return False
    return features.OF_BATCH.get(batch) not in subject.declined


def asked_or_unmasked(subject: Subject, batch: str) -> str:
    plain = "images" if subject.family.head is Head.IMAGE_CLASSIFICATION else "unmasked"
    return batch if is_asked(subject, batch) else plain


def image_sets(subject: Subject) -> dict[str, ImageSet]:
    return _DISCOVERED_IMAGE_SETS if subject.family.images else IMAGE_SETS


def make_batch(subject: Subject, name: str, shard: int) -> Batch:
    generator = seeded(subject.seed, name, shard)
    if builder := subject.family.batch_builder:
        return _users_batch(subject, load_object(builder)(_USERS_BATCHES.index(name), generator))
    if subject.family.head is Head.IMAGE_CLASSIFICATION:
        return _labelled_images(subject, name, shard, generator)
    inputs = _inputs(subject, name, shard, generator)
    side = "decoder_" if "decoder_input_ids" in inputs else ""
    if features.LEFT_PADDING in subject.declined and name != "right-padded":
        masks = inputs.keys() & {"attention_mask", "decoder_attention_mask"}
        inputs |= {key: torch.ones_like(inputs[key]) for key in masks}
    ids = inputs[f"{side}input_ids"]
    real = inputs.get(f"{side}attention_mask", torch.ones_like(ids)).bool()
    # Later shards have fewer targets, so that a mean of the ranks' means is wrong.
    counted = real & (torch.randint(8 + 2 * shard, ids.shape, generator=generator) < 7)
    if name in ("prompt-masked", "partly unlabelled"):  # only the last cp rank has a label
        counted[:, :-3], counted[-1, -2:], counted[0] = False, True, False
        counted &= name == "prompt-masked" or shard % 2 == 0
    targets = torch.randint(class_count(subject), ids.shape, generator=generator)
    if name == "labels alone" or name.endswith("prompts"):  # the model makes its decoder's ids itself
        inputs = {key: value for key, value in inputs.items() if not key.startswith("decoder_")}
    return Batch(inputs, real, targets.masked_fill(~counted, IGNORED), is_decoder_only(subject))


def _labelled_images(subject: Subject, name: str, shard: int, generator: torch.Generator) -> Batch:
    rows = _IMAGE_ROWS.get(name, _ROWS) - subject.variant.odd_lengths
    pixels, _ = draw_signal(main_input(subject), reference_config(subject), rows, 0, generator)
    targets = torch.randint(class_count(subject), (rows,), generator=generator)
    targets[: min(shard, rows - 1)] = IGNORED  # later shards have fewer
    if name == "prompt-masked":
        targets[:-1] = IGNORED
    elif name == "partly unlabelled" and shard % 2:
        targets[:] = IGNORED
    inputs = {main_input(subject): pixels.to(getattr(torch, subject.dtype))}
    return Batch(inputs, torch.ones(rows, dtype=torch.bool), targets, shifts_labels=False)


def _inputs(subject: Subject, name: str, shard: int, generator: torch.Generator) -> dict[str, Any]:
    config = reference_config(subject)
    if name in IMAGE_SETS:
        # Every other data shard goes without a kind of input that the others have.
        name = _ON_ODD_SHARDS.get(name, name) if shard % 2 else name
        images = image_sets(subject)[name]
        # The towers with learned positions take a video's frames with a timestamp between them.
        if "video" in name and hasattr(config.vision_config, "num_position_embeddings"):
            images = (((1, 3),) * 3, *images[1:])
        if form := subject.family.images:
            inputs = _with_discovered_images(subject, form, config, images, generator)
        else:
            inputs = _with_packed_patches(subject, config, images, generator)
        inputs = _first_row_as_video(config, inputs, len(images[0])) if "video" in name else inputs
    else:
        inputs = _text(subject, config, name, generator)
        if is_encoder_decoder(subject):
            inputs = _for_both_stacks(subject, config, name, inputs, generator)
        elif subject.family.head is Head.MASKED_LM:
            inputs |= _token_types(subject, config, inputs["input_ids"])
        if subject.variant.odd_lengths:  # and row counts that no mesh divides
            rows = 1 if name == "packed" else _ROWS - 1
            inputs = {
                key: value.narrow(-2 if key == "position_ids" else 0, 0, rows)
                if isinstance(value, Tensor)
                else value
                for key, value in inputs.items()
            }
    return inputs


def _for_both_stacks(
    subject: Subject, config: Any, name: str, text: dict[str, Any], generator: torch.Generator
) -> dict[str, Any]:
    """The encoder reads `text`, or a signal padded like it. The decoder has its padding in other rows."""
    source = text
    if (argument := main_input(subject)) != "input_ids":
        rows, tokens = text["input_ids"].shape
        signal, length = draw_signal(argument, config, rows, tokens, generator)
        source = {argument: signal.to(getattr(torch, subject.dtype))}
        if length and "attention_mask" in text:
            source["attention_mask"] = stretched(text["attention_mask"], length)
    own = _text(subject, config, name, generator, _DECODER_SURPLUS)
    return source | {f"decoder_{key}": value.roll(1, 0) for key, value in own.items()}


def _token_types(subject: Subject, config: Any, ids: Tensor) -> dict[str, Tensor]:
    """Two segments, which meet at another place in each row."""
    count = getattr(config, "type_vocab_size", None)
    if not (takes(subject, "token_type_ids") and isinstance(count, int) and count > 1):
        return {}
    is_second = torch.arange(ids.shape[1]) > ids.shape[1] // 3 + torch.arange(len(ids))[:, None]
    return {"token_type_ids": is_second * (count - 1)}


def _users_batch(subject: Subject, made: Any) -> Batch:
    if not isinstance(made, Mapping):
        raise TypeError(f"the batch builder returned {type(made).__name__}, not a dict of keyword arguments")
    inputs, mask = dict(made), made.get("attention_mask")
    for key, value in inputs.items():
        if isinstance(value, Tensor) and value.is_floating_point():
            inputs[key] = value.to(getattr(torch, subject.dtype))
    return Batch(inputs, mask.bool() if isinstance(mask, Tensor) else None, None)


def _first_row_as_video(config: Any, inputs: dict[str, Any], images: int) -> dict[str, Any]:
    """Its `images` become one video of three frames."""
    ids, kinds = inputs["input_ids"].clone(), inputs["mm_token_type_ids"].clone()
    grids, pixels = inputs["image_grid_thw"], inputs["pixel_values"]
    ids[0] = ids[0].masked_fill(kinds[0].bool(), config.video_token_id)
    kinds[0] *= 2
    patches, width = int(grids[:images].prod(1).sum()), int(grids[0, 2])
    others = {"pixel_values": pixels[patches:].clone(), "image_grid_thw": grids[images:]}
    return {
        "input_ids": ids,
        "attention_mask": inputs["attention_mask"],
        "mm_token_type_ids": kinds,
        "pixel_values_videos": pixels[:patches].clone(),
        "video_grid_thw": torch.tensor([[3, patches // 3 // width, width]]),
        **(others if len(grids) > images else {}),
    }


def _text(
    subject: Subject, config: Any, name: str, generator: torch.Generator, surplus: int = 0
) -> dict[str, Any]:
    length = surplus + (1 if name == "one-token prompts" else _LENGTHS[name] + subject.variant.odd_lengths)
    ids = _token_ids(config, (_ROWS, length), generator)
    positions = torch.arange(length).expand(_ROWS, -1)
    if name in (*_UNPADDED, "one-token prompts"):
        return {"input_ids": ids}
    if name == "near":
        return {"input_ids": ids, "position_ids": positions, "use_cache": False}
    if name == "far":
        limit = getattr(config.get_text_config(), "max_position_embeddings", None) or math.inf
        # Some tables of learned positions begin with two spare rows.
        start = max(0, min(_FAR_POSITION, limit - length - 2))
        return {"input_ids": ids, "position_ids": positions + start, "use_cache": False}
    if name == "one-token":  # every position is routed alike, and most experts get nothing
        return {"input_ids": ids[:1, :1].repeat(ids.shape)}
    if name == "packed":
        starts = torch.tensor([[3, 11], [1, length - 1], [length // 2, length // 2], [0, 0]])
        positions = positions - (starts[:, None, :] * (positions[..., None] >= starts[:, None, :])).amax(-1)
        if subject.packs_patches:  # for text, time, height and width
            positions = positions.repeat(4, 1, 1)
        # With a mask or a cache, transformers lets the documents see one another.
        return {"input_ids": ids, "position_ids": positions, "use_cache": False}
    real = positions < torch.tensor([[length - 3], [length], [1], [length // 2 - 1]])
    return {"input_ids": ids, "attention_mask": (real if name == "right-padded" else real.flip(1)).long()}


def _token_ids(config: Any, shape: tuple[int, int], generator: torch.Generator) -> Tensor:
    """No id repeats before all have come, so that the edges of every vocabulary shard are met."""
    ids = torch.randperm(config.get_text_config().vocab_size, generator=generator)
    reserved = [getattr(config, f"{kind}_token_id", None) for kind in ("image", "video")]
    reserved.append(getattr(tower_config(config), "image_token_id", None))
    ids = ids[~torch.isin(ids, torch.tensor([token for token in reserved if token is not None]))]
    return ids[torch.arange(math.prod(shape)) % len(ids)].view(shape)


def _with_placeholders(
    subject: Subject,
    config: Any,
    tokens: list[list[int]],
    generator: torch.Generator,
    tail: int = 0,
    gap: int = 1,
) -> tuple[dict[str, Any], Tensor]:
    """Left-padded rows with text before, between and after images of so many `tokens`, and their mask."""
    rows = [
        [False] * 2 + [flag for count in row for flag in [True] * count + [False] * gap] + [False] * tail
        for row in tokens
    ]
    length = -(-max(map(len, rows)) // 4) * 4 + subject.variant.odd_lengths
    is_image = torch.tensor([[False] * (length - len(row)) + row for row in rows])
    ids = _token_ids(config, (len(rows), length), generator)
    inputs = {
        "input_ids": ids.masked_fill(is_image, placeholder_id(config)),
        "attention_mask": torch.tensor([[0] * (length - len(row)) + [1] * len(row) for row in rows]),
    }
    return inputs, is_image


def _with_discovered_images(
    subject: Subject, form: ImageInputs, config: Any, images: ImageSet, generator: torch.Generator
) -> dict[str, Any]:
    if not any(images) or tower_config(config) is None:  # an override may take an optional tower away
        return _text(subject, config, "left-padded", generator)
    drawn = draw_images(form, config, images, generator)
    counts = iter(drawn.tokens)
    tokens = [[next(counts) for _ in row] for row in images]
    # A cached prefix may leave out three tokens, and must hold every image.
    gap = 2 if form.delimiters else 1
    inputs, is_image = _with_placeholders(subject, config, tokens, generator, tail=2, gap=gap)
    if form.delimiters:
        inputs["input_ids"] = delimited(inputs["input_ids"], is_image, form.delimiters, config)
    marks = {form.marker: is_image.long()} if form.marker else {}
    if (tiles := drawn.others.get("aspect_ratio_mask")) is not None:
        marks["cross_attention_mask"] = cross_attention_mask(is_image, tiles)
    return {**inputs, form.argument: drawn.pixels.to(getattr(torch, subject.dtype)), **drawn.others, **marks}


def _with_packed_patches(
    subject: Subject, config: Any, images: ImageSet, generator: torch.Generator
) -> dict[str, Any]:
    tokens = [[h * w for h, w in row] for row in images]
    inputs, is_image = _with_placeholders(subject, config, tokens, generator)
    if not is_image.any():
        return inputs
    tower = config.vision_config
    merge = tower.spatial_merge_size
    grids = torch.tensor([[1, h * merge, w * merge] for row in images for h, w in row])
    patch_width = tower.in_channels * tower.temporal_patch_size * tower.patch_size**2
    pixels = draw((int(grids.prod(1).sum()), patch_width), generator).to(getattr(torch, subject.dtype))
    return {**inputs, "pixel_values": pixels, "image_grid_thw": grids, "mm_token_type_ids": is_image.int()}
