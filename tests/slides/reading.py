import numpy as np

from tests.drawn_slides import source_of
from wisemae_ray.slides.opening import open_slide
from wisemae_ray.slides.squares import read_squares


def squares(slide, corners, side_px, out_px=None, threads=2):
    corners = np.array(corners, np.int64)
    blocks = read_squares(
        slide, corners, side_px, out_px or side_px, lambda _, images: images, threads=threads, block_bytes=6000
    )
    return np.concatenate(list(blocks))


def square_of(path, corner, side_px, out_px=None, reader="auto"):
    with open_slide(source_of(path, default_mpp=0.25), reader) as slide:
        return squares(slide, [corner], side_px, out_px)[0]


def distance(first, second):
    assert first.shape == second.shape
    return np.abs(first.astype(int) - second).mean()
