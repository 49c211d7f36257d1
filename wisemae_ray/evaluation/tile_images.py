"""The images of a tile folder, as RGB arrays of one size."""

import io
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from PIL import Image, ImageOps
from upath import UPath

from wisemae_ray.errors import InputError
from wisemae_ray.workspace.files import is_local

MAX_SIDE_PX = 8192
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP")
_BLOCK = 128
_REMOTE_READS = 32


def read_tile(path: UPath, side_px: int) -> np.ndarray:
    """Return (side_px, side_px, 3) uint8: the image's largest central square, resized, over white."""
    try:
        with (
            path.open("rb") as file,
            Image.open(file if is_local(path) else io.BytesIO(file.read()), formats=_FORMATS) as image,
        ):
            if max(image.size) > MAX_SIDE_PX:
                raise ValueError(f"it is {image.width} x {image.height} px, and the limit is {MAX_SIDE_PX}")
            rgb = _as_rgb(image)
            if rgb.size != (side_px, side_px):
                rgb = ImageOps.fit(rgb, (side_px, side_px), Image.Resampling.BICUBIC)
            return np.asarray(rgb)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = f"it is not {', '.join(_FORMATS)}" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(
            f"{path} cannot be read as a tile: {cause}. Replace it, or take it out of the folder."
        ) from error


def read_tiles(paths: Sequence[UPath], side_px: int, threads: int) -> Iterator[np.ndarray]:
    """Yield the images in order, in blocks. The next block is decoded while the last is used."""
    read = partial(read_tile, side_px=side_px)
    with ThreadPoolExecutor(threads if is_local(paths[0]) else _REMOTE_READS) as pool:
        ahead = pool.map(read, paths[:_BLOCK])
        for start in range(0, len(paths), _BLOCK):
            block, ahead = ahead, pool.map(read, paths[start + _BLOCK : start + 2 * _BLOCK])
            yield np.stack(list(block))


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow would clip these to 255.
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no known range")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image if image.mode == "RGB" else image.convert("RGB")
