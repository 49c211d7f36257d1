import json

import cv2
import numpy as np
import pytest

from wisemae_ray.reporting.heatmaps import draw_heatmap, draw_selection, write_geojson, write_heatmap
from wisemae_ray.workspace.files import as_path

PINK = (230, 160, 200)


def box_of(mask):
    rows, columns = np.nonzero(mask)
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])


@pytest.mark.parametrize("seed", range(20))
def test_a_square_lies_on_its_place_to_within_a_pixel(seed):
    rng = np.random.default_rng(seed)
    extent, size = rng.integers(3000, 200_000, 2), int(rng.integers(16, 2000))
    shape = np.ceil(extent / extent.max() * rng.integers(200, 700)).astype(int)
    thumbnail = np.full((shape[1], shape[0], 3), PINK, np.uint8)
    faded = draw_selection(thumbnail, extent, [], size)

    for corner in [(0, 0), (extent[0] - size, 0), (0, extent[1] - size), extent - size, rng.integers(extent - size)]:
        expected = np.concatenate([corner, np.add(corner, size)]) * np.tile(shape / extent, 2)
        heated = draw_heatmap(thumbnail, extent, [corner], size, [1.0]) != thumbnail
        selected = draw_selection(thumbnail, extent, [corner], size) != faded
        assert box_of(heated.any(axis=2)) == pytest.approx(expected, abs=1.001)
        assert box_of(selected.any(axis=2)) == pytest.approx(expected, abs=1.001)


def test_the_most_attended_tile_is_red_and_the_least_blue(tmp_path):
    coords = [(100 * column, 0) for column in range(5)]
    write_heatmap(
        as_path(tmp_path / "a.png"),
        np.full((20, 50, 3), PINK, np.uint8),
        (500, 200),
        coords,
        100,
        [0.1, 0.9, 1e-9, 0.2, 0.3],
    )

    picture = cv2.imread(str(tmp_path / "a.png"), cv2.IMREAD_COLOR_RGB)

    assert [picture[5, 15].argmax(), picture[5, 25].argmax()] == [0, 2]
    assert (picture[10:] == PINK).all()


def test_geojson_has_a_closed_square_for_each_tile_and_only_finite_numbers(tmp_path):
    write_geojson(
        as_path(tmp_path / "a.geojson"),
        np.array([[10, 20], [0, 0]]),
        np.int64(5),
        {"attention": np.float32([0.5, np.nan])},
    )

    first, second = json.loads((tmp_path / "a.geojson").read_text())["features"]

    assert first == {
        "type": "Feature",
        "geometry": {"type": "Polygon", "coordinates": [[[10, 20], [15, 20], [15, 25], [10, 25], [10, 20]]]},
        "properties": {"objectType": "tile", "measurements": {"attention": 0.5}},
    }
    assert second["properties"]["measurements"] == {}
