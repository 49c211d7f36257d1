"""Pictures of a slide: plain, and with its mask and selection."""

import cv2
import numpy as np
import pandas as pd
import simplejpeg

from wisemae_ray.selection.layout import TissueLayout

# Apart for the colour-blind too, and from H&E.
TISSUE_OUTLINE = (0, 114, 178)
LEFT_OUT = (230, 159, 0)
SELECTED = (0, 190, 90)


def as_jpeg(picture: np.ndarray) -> bytes:
    return simplejpeg.encode_jpeg(np.ascontiguousarray(picture), quality=85, colorsubsampling="444")


def draw_preview(layout: TissueLayout, regions: pd.DataFrame, width_px: int, height_px: int) -> np.ndarray:
    """Return the thumbnail with tissue outlined in blue, what is left out tinted orange, and the selection in green."""
    picture = layout.thumbnail.copy()
    size = picture.shape[1::-1]

    def fitted(mask: np.ndarray) -> np.ndarray:
        return cv2.resize(mask, size, interpolation=cv2.INTER_NEAREST_EXACT)

    left_out = fitted(layout.mask.artefact if layout.allowed is None else layout.mask.artefact | (1 - layout.allowed))
    if left_out.any():
        tinted = cv2.transform(picture, np.column_stack([np.eye(3), LEFT_OUT]) / 2)
        cv2.copyTo(tinted, left_out, picture)
    outlines, _ = cv2.findContours(fitted(layout.mask.tissue), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    cv2.polylines(picture, outlines, True, TISSUE_OUTLINE)
    scale = np.divide(size, (width_px, height_px))
    corners = regions[["x", "y"]].to_numpy()[regions["selected"].to_numpy()]
    low, high = np.rint(corners * scale), np.rint((corners + layout.geometry.region_px) * scale) - 1
    thickness = 2 if layout.geometry.region_px * scale[0] > 24 else 1
    for top_left, bottom_right in zip(low.astype(int).tolist(), high.astype(int).tolist(), strict=True):
        cv2.rectangle(picture, top_left, bottom_right, SELECTED, thickness)
    return picture
