"""The control that sees only colour. Where it matches an encoder, the task needs no morphology."""

import cv2
import numpy as np

BINS = 8  # For each of red, green and blue.


def colour_histogram(pixels: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
    """Return the square root of the share of (height, width, 3) uint8 pixels in each cell of the RGB cube."""
    counts = cv2.calcHist([pixels], [0, 1, 2], mask, [BINS] * 3, [0, 256] * 3).ravel()
    return np.sqrt(counts / counts.sum())


def bag_histogram(thumbnail: np.ndarray, coords: np.ndarray, size_px: int, extent_px: tuple[int, int]) -> np.ndarray:
    """Return the histogram of a thumbnail under a bag's tiles. Positions and (width, height) are level-0 pixels."""
    shape = np.array(thumbnail.shape[1::-1])
    scale = shape / extent_px
    starts = np.minimum(np.floor(coords * scale), shape - 1)
    boxes = np.unique(np.hstack([starts, np.ceil((coords + size_px) * scale)]).astype(int), axis=0)
    mask = np.zeros(thumbnail.shape[:2], np.uint8)
    for left, top, right, bottom in boxes.tolist():
        mask[top:bottom, left:right] = 1
    return colour_histogram(thumbnail, mask)
