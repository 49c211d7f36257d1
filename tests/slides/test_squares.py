import threading
from collections import Counter

import numpy as np
import pytest

from tests.slides.reading import squares
from wisemae_ray.errors import SlideError
from wisemae_ray.slides.geometry import grid_corners
from wisemae_ray.slides.pyramid import Level, Slide
from wisemae_ray.slides.squares import read_squares, reading_order


def slide_of(image, tile_height, tile_width, decoded, damaged=None):
    def decode(places):
        for row, column in places:
            if (row, column) == damaged:
                raise SlideError("damaged")
            decoded.append((row, column))
            yield image[row * tile_height :, column * tile_width :][:tile_height, :tile_width]

    height, width = image.shape[:2]
    sizes = {"width_px": width, "height_px": height, "tile_width_px": tile_width, "tile_height_px": tile_height}
    return Slide(name="drawn", levels=[Level(factor=1, decode=decode, **sizes)])


@pytest.mark.parametrize("seed", range(30))
def test_any_squares_are_the_images_pixels_and_no_tile_is_decoded_twice_or_in_vain(seed):
    generator = np.random.default_rng(seed)
    image = generator.integers(0, 256, (*generator.integers(60, 200, 2), 3), dtype=np.uint8)
    tile_height, tile_width, side = generator.integers(3, 50, 3).tolist()
    corners = generator.integers(0, np.array(image.shape[1::-1]) - side + 1, (generator.integers(1, 60), 2))
    decoded = []

    images = squares(slide_of(image, tile_height, tile_width, decoded), corners, side, threads=1 + seed % 4)

    np.testing.assert_array_equal(images, [image[y : y + side, x : x + side] for x, y in corners])
    touched = np.zeros(image.shape[:2], bool)
    for x, y in corners:
        touched[y : y + side, x : x + side] = True
    assert Counter(decoded) == Counter(set(map(tuple, np.argwhere(touched) // (tile_height, tile_width))))


def test_bands_of_a_wide_slide_join_up(monkeypatch):
    for module in ("squares", "read_plan"):
        monkeypatch.setattr(f"wisemae_ray.slides.{module}.BAND_PX", 64)
    image = np.random.default_rng(0).integers(0, 256, (60, 300, 3), dtype=np.uint8)
    corners = grid_corners(300, 60, 14)
    corners = corners[reading_order(corners)]

    images = squares(slide_of(image, 16, 16, []), corners, 14)

    np.testing.assert_array_equal(images, [image[y : y + 14, x : x + 14] for x, y in corners])


def test_a_damaged_tile_that_blocks_share_fails_the_read_and_leaves_no_thread():
    slide = slide_of(np.zeros((200, 200, 3), np.uint8), 32, 32, [], damaged=(2, 2))

    with pytest.raises(SlideError, match="damaged"):
        squares(slide, grid_corners(200, 200, 20), 20, threads=4)

    assert not [thread for thread in threading.enumerate() if thread.name.startswith("decode")]


def test_decoding_runs_only_a_little_ahead_of_a_slow_consumer():
    decoded = []
    slide = slide_of(np.zeros((4000, 400, 3), np.uint8), 40, 40, decoded)

    blocks = read_squares(slide, grid_corners(400, 4000, 40), 40, 40, lambda span, _: span, threads=2, block_bytes=1)
    next(blocks)
    blocks.close()

    assert 1 <= len(decoded) <= 8
