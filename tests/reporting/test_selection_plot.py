import cv2
import numpy as np
import pandas as pd
import pytest
import tifffile

from tests.reporting.test_heatmaps import box_of
from wisemae_ray.config.tiles import TileSettings
from wisemae_ray.reporting.heatmaps import SELECTION_RGB
from wisemae_ray.reporting.selection_plot import plot_selection
from wisemae_ray.slides.geometry import Geometry
from wisemae_ray.slides.survey import survey
from wisemae_ray.workspace.files import as_path


@pytest.mark.parametrize(("mpp", "size"), [(0.25, 64), (0.504, 224), (0.37, 96)])
def test_overlays_lie_on_the_marked_corners_of_an_oblong_slide(tmp_path, mpp, size):
    side = Geometry.of(mpp, TileSettings(size=size)).region_px
    width, height = 4099, 1531
    corners = [(x, y) for x in (0, (width // side - 1) * side) for y in (0, (height // side - 1) * side)]
    image = np.full((height, width, 3), 255, np.uint8)
    for x, y in corners:
        image[y : y + side, x : x + side] = (100, 0, 100)
    tifffile.imwrite(tmp_path / "a.tif", image, tile=(256, 256), compression="zlib")
    (source,) = survey({"$\\a$": as_path(tmp_path / "a.tif")}, {}, mpp)
    regions = pd.DataFrame(corners, columns=["x", "y"]).assign(size=side, energy=[1, 2, 3, 4], selected=True)

    figure = plot_selection(source, regions)

    plain, energy, selection = (np.asarray(axes.images[0].get_array()) for axes in figure.axes[:3])
    down, across = np.array(plain.shape[:2]) // 2
    for quarter in (np.s_[:down, :across], np.s_[down:, :across], np.s_[:down, across:], np.s_[down:, across:]):
        mark = box_of(plain[quarter][..., 1] < 128)
        assert abs(box_of((energy != plain)[quarter].any(axis=2)) - mark).max() <= 1
        assert abs(box_of((selection[quarter] == SELECTION_RGB).all(axis=2)) - mark).max() <= 1
    assert cv2.imdecode(np.frombuffer(figure._repr_png_(), np.uint8), cv2.IMREAD_COLOR).shape[1] == 1200
