import numpy as np
import pytest
import tifffile
from PIL import Image

from wisemae_ray.errors import InputError
from wisemae_ray.evaluation.colour import bag_histogram, colour_histogram
from wisemae_ray.evaluation.tile_images import read_tile, read_tiles
from wisemae_ray.workspace.files import as_path

PIXELS = np.random.default_rng(0).integers(0, 256, (16, 16, 3), dtype=np.uint8)
GREY = PIXELS[..., 0]


@pytest.mark.parametrize(
    ("name", "write", "expected"),
    [
        ("plain.png", lambda path: Image.fromarray(PIXELS).save(path), PIXELS),
        ("opaque.png", lambda path: Image.fromarray(PIXELS).convert("RGBA").save(path), PIXELS),
        ("clear.png", lambda path: Image.new("RGBA", (16, 16)).save(path), np.full_like(PIXELS, 255)),
        ("lzw.TIF", lambda path: tifffile.imwrite(path, PIXELS, compression="lzw"), PIXELS),
        ("deep.tif", lambda path: tifffile.imwrite(path, PIXELS * np.uint16(257)), PIXELS),
        ("deep grey.tif", lambda path: tifffile.imwrite(path, GREY * np.uint16(257)), np.dstack([GREY] * 3)),
        ("cmyk.tif", lambda path: Image.fromarray(PIXELS).convert("CMYK").save(path), PIXELS),
        ("misnamed.jpg", lambda path: Image.fromarray(PIXELS).save(path, "PNG"), PIXELS),
        ("wide.png", lambda path: Image.fromarray(np.pad(PIXELS, [(0, 0), (4, 4), (0, 0)])).save(path), PIXELS),
    ],
)
def test_images_as_people_save_them_give_the_same_pixels(tmp_path, name, write, expected):
    write(tmp_path / name)

    np.testing.assert_array_equal(read_tile(as_path(tmp_path / name), 16), expected)


def truncated(path):
    Image.fromarray(np.tile(PIXELS, (8, 8, 1))).save(path, "JPEG")
    path.write_bytes(path.read_bytes()[:2000])


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: path.touch(), "it is not JPEG"),
        (truncated, "truncated"),
        (lambda path: Image.new("1", (9000, 8)).save(path, "PNG"), "the limit is 8192"),
        (lambda path: tifffile.imwrite(path, GREY / np.float32(255)), "32-bit"),
    ],
)
def test_a_bad_image_is_named_with_its_cause(tmp_path, write, cause):
    write(tmp_path / "bad.tif")

    with pytest.raises(InputError, match=rf"bad\.tif.*{cause}"):
        read_tile(as_path(tmp_path / "bad.tif"), 16)


def test_many_images_come_in_order_at_the_size_asked_for(tmp_path):
    paths = [as_path(tmp_path / f"{shade}.png") for shade in range(256)]
    for shade, path in enumerate(paths):
        Image.new("L", (8 + shade % 5, 8), shade).save(str(path))

    tiles = np.concatenate(list(read_tiles(paths + paths[:1], 4, threads=2)))

    np.testing.assert_array_equal(tiles, np.broadcast_to(np.arange(257)[:, None, None, None] % 256, (257, 4, 4, 3)))


def test_the_colour_histogram_is_numpys():
    counts, _ = np.histogramdd(PIXELS.reshape(-1, 3), bins=8, range=[(0, 256)] * 3)

    np.testing.assert_allclose(colour_histogram(PIXELS) ** 2, counts.ravel() / 256, atol=1e-7)


def test_a_bags_histogram_counts_only_the_pixels_under_its_tiles():
    thumbnail = PIXELS[:8].copy()  # 16 wide, for a slide 1,600 wide.

    actual = bag_histogram(thumbnail, np.array([[1200, 0], [1200, 400]]), 400, (1600, 800))

    np.testing.assert_allclose(actual, colour_histogram(thumbnail[:, 12:].copy()))
