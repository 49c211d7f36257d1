"""Tell tissue from glass, ink and dirt in a picture of the slide at about 8 microns per pixel.

Tissue has both colour and fine texture. Glass and smudges lack the texture, whatever their tint. Ink and scanner
borders are known by a colour that stains do not have, or by being dense and smooth at once.
"""

from dataclasses import dataclass

import cv2
import numpy as np

MASK_MPP = 8.0

_GLASS = 240  # Colours are judged after glass is balanced to this grey.
_LEAST_CHROMA = 4  # Of 255, against the glass.
_LEAST_PINK = 1.2  # Likewise, along eosin's colour and over 90 microns: fat is nearly all empty cells.
_SMUDGE_CHROMA = 10
# Texture is the sum, over 5 x 5 pixels, of each grey level's distance from the median around it.
_LEAST_TEXTURE = 15
_SMOOTH_INK_TEXTURE = 25
_LARGEST_GAP_PX = 600  # A gap in tissue up to this area, 200 microns across, is a fat cell or an air space.
_SMALLEST_PIECE_PX = 100  # 80 microns across; anything smaller is debris.
_SHORTEST_STROKE_PX = 100  # 0.8 mm.


@dataclass(frozen=True, kw_only=True)
class TissueMask:
    """(height, width) uint8 pictures of 0 and 1."""

    tissue: np.ndarray  # With its small gaps filled.
    stained: np.ndarray  # The part of `tissue` that is darker than glass.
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
    balanced = cv2.transform(pixels, np.diag(_GLASS / _glass_colour(pixels, texture)))
    chroma = np.subtract(*_extremes(*cv2.split(cv2.blur(balanced, (3, 3)))))
    coloured, textured = _ones(chroma >= _LEAST_CHROMA), _ones(texture >= _LEAST_TEXTURE)
    # In eighths, from an offset that keeps a faint green below zero.
    pink = cv2.blur(cv2.transform(balanced, np.array([[4, -8, 4, 32]], float)), (11, 11))
    beside_stain = cv2.dilate(_ones(chroma >= 20), _square(7))  # There the wide blur would tint the glass.
    coloured |= (pink >= 32 + 8 * _LEAST_PINK) & textured & (1 - beside_stain)

    artefact = _artefacts(balanced, texture, coloured & textured, exclude_ink)
    # JPEG rings around a smudge's edge, which would pass for texture.
    smudge = cv2.dilate(_thick((chroma >= _SMUDGE_CHROMA) & (1 - textured)), _square(11))
    tissue: np.ndarray = cv2.morphologyEx(coloured & textured & (1 - (artefact | smudge)), cv2.MORPH_CLOSE, _square(7))
    tissue = cv2.erode(_tidied(tissue, coloured), _square(3))  # Takes back what the blur spread.
    tissue[artefact.view(bool)] = 0
    stained = tissue & _ones(cv2.extractChannel(balanced, 1) <= _GLASS - 5)  # All stains absorb green.
    return TissueMask(tissue=tissue, stained=stained, artefact=artefact, factor=factor)


def _glass_colour(pixels: np.ndarray, texture: np.ndarray) -> np.ndarray:
    smooth = pixels[::8, ::8][texture[::8, ::8] < _LEAST_TEXTURE]
    brightest, darkest = _extremes(*smooth.T)
    glass = smooth[(darkest > 170) & (darkest < 255) & (brightest - darkest < 30)]  # Pure white was never scanned.
    return np.median(glass, axis=0) if len(glass) > 0.01 * texture.size / 64 else np.full(3, 245.0)


def _artefacts(balanced: np.ndarray, texture: np.ndarray, structured: np.ndarray, exclude_ink: bool) -> np.ndarray:
    hsv = cv2.cvtColor(balanced, cv2.COLOR_RGB2HSV)

    def having(*, hue: tuple[int, int] = (0, 360), vivid: int = 0, dull: int = 255, dark: int = 255) -> np.ndarray:
        """Hue in degrees; the least and the most saturation, and the most value, of 255."""
        return _ones(cv2.inRange(hsv, (hue[0] // 2, vivid, 0), (hue[1] // 2, dull, dark)) > 0)

    overstained = having(hue=(256, 344), vivid=120)  # Crowded nuclei can be as dark as ink, but keep their colour.
    black = _clustered(having(dark=20) | (having(dark=45) & (1 - overstained)) | having(dull=60, dark=90))
    if not exclude_ink:
        return cv2.dilate(black, _square(5))
    grey = _thick(having(dull=35, dark=150) | having(dull=115, dark=100))
    dense = (having(vivid=100) | having(hue=(70, 250), vivid=60) | having(dark=150)) & (1 - having(hue=(290, 340)))
    smooth = _thick(dense & (texture < _SMOOTH_INK_TEXTURE), 3)  # But not as pink as colloid.
    sure = black | grey | smooth

    # In some scans haematoxylin is as blue as 235 degrees, but then neither as vivid nor as dark as ink.
    unlike_stain = _clustered(having(hue=(70, 226), vivid=100) | having(hue=(226, 246), vivid=205))
    unlike_stain |= _thick(having(hue=(70, 200), vivid=40, dark=185), 3)
    unlike_stain |= _thick(having(hue=(200, 244), vivid=110, dark=205))

    def unless_prevailing(colour: np.ndarray) -> np.ndarray:
        """A colour that most of the tissue has is a stain."""
        return colour & int(np.count_nonzero(colour & structured) <= np.count_nonzero(structured) / 2)

    sure |= unless_prevailing(unlike_stain)
    # Blood, pigment and haematoxylin can match a pen over tissue, but a stroke is plainly ink somewhere along its
    # length, or has a stroke's shape.
    red = _thick(having(hue=(330, 360), vivid=110) | having(hue=(0, 20), vivid=110), 3)
    blue = _thick(having(hue=(70, 256), vivid=60, dark=210) | having(hue=(70, 240), vivid=60), 3)
    brown = _thick(having(hue=(0, 70), vivid=60) | having(hue=(346, 360), vivid=90, dark=150), 3)
    purple = _thick(having(hue=(246, 290), vivid=130), 3)
    dusky = _thick(having(dull=85, dark=150), 3)
    for colour, share in ((red, 0.05), (blue, 0.05), (brown, 0.15), (purple, 0.15), (dusky, 0.15)):
        if colour.any():
            doubtful = unless_prevailing(colour)
            sure |= _pieces_mostly(doubtful, sure, share) | _strokes(doubtful, structured)
    return cv2.dilate(sure, _square(5))


def _strokes(pieces: np.ndarray, tissue: np.ndarray) -> np.ndarray:
    """Keep the pieces that are long, evenly wide and surrounded by tissue, which a needle core or a lining is not."""
    pieces = cv2.morphologyEx(pieces, cv2.MORPH_CLOSE, _square(3))
    strokes: np.ndarray = np.zeros_like(pieces)
    for outline in cv2.findContours(_thick(pieces), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
        x, y, width, height = cv2.boundingRect(outline)
        if max(width, height) < _SHORTEST_STROKE_PX:
            continue
        box = np.s_[max(0, y - 4) : y + height + 4, max(0, x - 4) : x + width + 4]
        piece: np.ndarray = np.zeros_like(pieces[box])
        cv2.fillPoly(piece, [outline], 1, offset=(-box[1].start, -box[0].start))
        piece &= pieces[box]
        depth = cv2.distanceTransform(np.pad(piece, 1), cv2.DIST_L2, 5)
        area, half_width, edge = np.count_nonzero(depth), depth.max(), np.count_nonzero((depth > 0) & (depth < 1.2))
        # A band's area is its edge times half its width. That of a disc is half as much, and of a ragged shape less.
        even = area > 0.7 * edge * half_width and edge > 20 * half_width
        rim = (cv2.dilate(piece, _square(9)) - piece).view(bool)
        if even and tissue[box][rim].mean() > 0.8:
            strokes[box] |= piece
    return strokes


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


def _extremes(red: np.ndarray, green: np.ndarray, blue: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.maximum(np.maximum(red, green), blue), np.minimum(np.minimum(red, green), blue)


def _clustered(mask: np.ndarray) -> np.ndarray:
    """Drop lone pixels, but keep thin lines."""
    return mask & (cv2.boxFilter(mask, -1, (3, 3), normalize=False) >= 3)


def _thick(mask: np.ndarray, side: int = 5) -> np.ndarray:
    return cv2.morphologyEx(mask, cv2.MORPH_OPEN, _square(side))


def _square(side: int) -> np.ndarray:
    return np.ones((side, side), np.uint8)


def _ones(condition: np.ndarray) -> np.ndarray:
    return condition.view(np.uint8)
