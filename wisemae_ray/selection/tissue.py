"""Tell tissue from glass, ink and dirt in a picture of the slide at about 8 microns per pixel.

Tissue has both colour and fine texture. Glass and smudges lack the texture, whatever their tint. Ink and scanner
borders are known by a colour that stains do not have, or by being dense and smooth at once.
"""

from dataclasses import dataclass

import cv2
import numpy as np

MASK_MPP = 8.0

_LEAST_CHROMA = 4  # Of 255, against the glass. The membranes of fat cells reach little more.
_LEAST_TEXTURE = 0.6  # Mean distance of a grey level from the median around it.
_SMOOTH_INK_TEXTURE = 1.0
_LARGEST_GAP_PX = 600  # A gap in tissue up to this area, 200 microns across, is a fat cell or an air space.
_SMALLEST_PIECE_PX = 100  # 80 microns across; anything smaller is debris.


@dataclass(frozen=True, kw_only=True)
class TissueMask:
    """(height, width) uint8 pictures of 0 and 1."""

    tissue: np.ndarray  # With its small gaps filled.
    stained: np.ndarray  # The part of `tissue` that has colour itself.
    artefact: np.ndarray  # Ink, borders and excluded areas: nothing that touches them is used.
    factor: int  # Level-0 pixels along the side of one pixel.

    def shares(self, picture: np.ndarray, corners: np.ndarray, side_px: int) -> np.ndarray:
        """Return the mean of a picture on the mask's grid, within each square of level-0 corners."""
        limit = np.array(picture.shape[1::-1])
        low = np.minimum(np.rint(corners / self.factor).astype(int), limit - 1)
        high = np.clip(np.rint((corners + side_px) / self.factor).astype(int), low + 1, limit)
        (left, top), (right, bottom) = low.T, high.T
        # The running sums may wrap around, but their differences over one square do not.
        sums = cv2.integral(picture)
        inside = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
        return (inside.T / ((right - left) * (bottom - top))).T


def find_tissue(pixels: np.ndarray, factor: int, *, exclude_ink: bool = True) -> TissueMask:
    """Mask a (height, width, 3) uint8 picture that reduces level 0 by `factor`."""
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    # A median keeps edges, so the outline of a smooth shape is no texture.
    roughness = cv2.absdiff(grey, cv2.medianBlur(grey, 3))
    texture = cv2.boxFilter(np.minimum(roughness, 8), -1, (5, 5), normalize=False)
    balanced = cv2.transform(pixels, np.diag(240 / _glass_colour(pixels, texture)))
    red, green, blue = cv2.split(cv2.blur(balanced, (3, 3)))
    chroma = np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)
    coloured = _ones(chroma >= _LEAST_CHROMA)
    structured = coloured & (texture >= round(25 * _LEAST_TEXTURE))

    artefact = _artefacts(balanced, texture, structured, exclude_ink)
    tissue = cv2.morphologyEx(structured & (1 - artefact), cv2.MORPH_CLOSE, _square(7))
    tissue = cv2.erode(_tidied(tissue, coloured), _square(3))  # Takes back what the blur spread.
    tissue &= 1 - artefact
    return TissueMask(tissue=tissue, stained=tissue & coloured, artefact=artefact, factor=factor)


def _glass_colour(pixels: np.ndarray, texture: np.ndarray) -> np.ndarray:
    smooth = pixels[::8, ::8][texture[::8, ::8] < 25 * _LEAST_TEXTURE]
    red, green, blue = smooth.T
    darkest, brightest = np.minimum(np.minimum(red, green), blue), np.maximum(np.maximum(red, green), blue)
    glass = smooth[(darkest > 170) & (darkest < 255) & (brightest - darkest < 30)]  # Pure white was never scanned.
    return np.median(glass, axis=0) if len(glass) > 0.01 * texture.size / 64 else np.full(3, 245.0)


def _artefacts(balanced: np.ndarray, texture: np.ndarray, structured: np.ndarray, exclude_ink: bool) -> np.ndarray:
    hsv = cv2.cvtColor(balanced, cv2.COLOR_RGB2HSV)

    def having(*, hue: tuple[int, int] = (0, 360), vivid: int = 0, dull: int = 255, dark: int = 255) -> np.ndarray:
        """Hue in degrees; the least and the most saturation, and the most value, of 255."""
        return cv2.inRange(hsv, (hue[0] // 2, vivid, 0), (hue[1] // 2, dull, dark)) & 1

    black = having(dark=45) | having(dull=60, dark=90)
    if not exclude_ink:
        return cv2.dilate(black, _square(5))
    grey = _thick(having(dull=35, dark=150) | having(dull=115, dark=100))
    eosin = having(hue=(290, 340))
    dense = (having(vivid=100) | having(dark=150)) & (1 - eosin)
    smooth = _thick(dense & (texture < 25 * _SMOOTH_INK_TEXTURE), 3)
    sure = black | grey | smooth

    # Haematoxylin is as blue as 235 degrees in some scans, but then not as vivid as ink.
    unlike_stain = having(hue=(70, 226), vivid=100) | having(hue=(226, 246), vivid=205)
    unlike_stain |= _thick(having(hue=(70, 200), vivid=40, dark=170), 3)
    if np.count_nonzero(unlike_stain & structured) < np.count_nonzero(structured) / 2:
        sure |= unlike_stain  # Were most of the tissue that colour, it would be a stain.
    # Blood and haematoxylin can match a pen over tissue, but a stroke is plainly ink somewhere along its length.
    red, blue = having(hue=(340, 360), vivid=110) | having(hue=(0, 20), vivid=110), having(hue=(70, 262), vivid=90)
    return cv2.dilate(sure | _pieces_mostly(_thick(red | blue, 3), sure, 0.05), _square(5))


def _pieces_mostly(pieces: np.ndarray, marked: np.ndarray, share: float) -> np.ndarray:
    """Keep the connected pieces of which at least a share is marked."""
    if not (pieces & marked).any():
        return np.zeros_like(pieces)
    count, labels = cv2.connectedComponents(pieces)
    inside = pieces.view(bool)
    own = labels[inside]
    kept = np.bincount(own, marked[inside], count) >= share * np.bincount(own, minlength=count)
    result = np.zeros_like(pieces)
    result[inside] = kept[own]
    return result


def _tidied(mask: np.ndarray, coloured: np.ndarray) -> np.ndarray:
    """Drop debris, and fill gaps: small ones wholly, and large ones where they have colour, as colloid has."""
    outlines, hierarchy = cv2.findContours(mask, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    enclosed, small_gaps = np.zeros_like(mask), np.zeros_like(mask)
    for outline, (*_, parent) in zip(outlines, hierarchy[0] if outlines else [], strict=True):
        area = cv2.contourArea(outline)
        if parent < 0 and area >= _SMALLEST_PIECE_PX:
            cv2.fillPoly(enclosed, [outline], 1)
        elif parent >= 0 and area <= _LARGEST_GAP_PX:
            cv2.fillPoly(small_gaps, [outline], 1)
    return enclosed & (mask | small_gaps | coloured)


def _thick(mask: np.ndarray, side: int = 5) -> np.ndarray:
    return cv2.morphologyEx(mask, cv2.MORPH_OPEN, _square(side))


def _square(side: int) -> np.ndarray:
    return np.ones((side, side), np.uint8)


def _ones(condition: np.ndarray) -> np.ndarray:
    return condition.view(np.uint8)
