import pytest

from hyper_parallel.models.qwen2_vl.adapter.images import parse_images
from tests.models import small_batch

IMAGE_TOKEN = 5


def test_items_point_at_their_pixels_and_tokens():
    batch = small_batch("mixed images", "qwen2_5_vl")
    items = parse_images(batch, 2, IMAGE_TOKEN)
    assert [(item.batch_index, item.output_rows) for item in items] == [
        (0, 2),
        (0, 15),
        (0, 1),
        (2, 4),
        (2, 3),
        (2, 3),
    ]
    assert [item.payload_start for item in items] == [0, 8, 68, 72, 88, 100]
    for item in items:
        span = batch["input_ids"][item.batch_index].narrow(
            0, item.decoder_token_start, item.decoder_token_length
        )
        assert span.tolist() == [IMAGE_TOKEN] * item.output_rows


def test_text_has_no_items():
    assert parse_images(small_batch("no image", "qwen2_5_vl"), 2, IMAGE_TOKEN) == []


@pytest.mark.parametrize(
    ("key", "spoil", "message"),
    [
        ("pixel_values", lambda pixels: pixels[:-1], "image 5 .* ends at patch"),
        ("image_grid_thw", lambda grids: grids[:-1], "image_grid_thw describes"),
        ("image_grid_thw", lambda grids: grids + 1, "can't be merged"),
        ("input_ids", lambda ids: ids[:, :-3], "fewer image tokens"),
    ],
)
def test_a_batch_that_contradicts_itself_is_refused(key, spoil, message):
    batch = small_batch("mixed images", "qwen2_5_vl")
    with pytest.raises(ValueError, match=message):
        parse_images({**batch, key: spoil(batch[key])}, 2, IMAGE_TOKEN)
