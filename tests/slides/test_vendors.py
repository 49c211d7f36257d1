import json
import shutil

import openslide
import pytest

from tests.drawn_slides import REGION, source_of, tissue
from tests.slides.reading import distance, square_of
from tests.slides.vendor_files import write_ndpi, write_scn
from wisemae_ray.config.tiles import TileSettings
from wisemae_ray.reporting.exports import write_qupath_regions
from wisemae_ray.selection.regions import select_regions
from wisemae_ray.selection.tiling import tile_slide
from wisemae_ray.workspace.files import as_path

IMAGE = tissue(2 * REGION, 2 * REGION)
ORIGIN = (3 * REGION, 2 * REGION)


@pytest.fixture(scope="module")
def scn(tmp_path_factory):
    return write_scn(tmp_path_factory.mktemp("scn") / "a.scn", IMAGE, ORIGIN, (6 * REGION, 5 * REGION))


def test_an_ndpi_file_gives_its_scale_and_pixels(tmp_path):
    path = write_ndpi(tmp_path / "a.ndpi", IMAGE)

    assert (source_of(path).mpp, len(select_regions(source_of(path)))) == (0.25, 4)
    assert distance(square_of(path, (800, 300), 224), IMAGE[300:524, 800:1024]) < 3


def test_coordinates_of_an_scn_file_are_those_of_its_canvas(scn):
    assert distance(square_of(scn, (ORIGIN[0] + 800, ORIGIN[1] + 300), 224), IMAGE[300:524, 800:1024]) < 3


def test_qupaths_coordinates_count_from_the_scanned_area_both_ways(scn, tmp_path):
    top_right = [[REGION, 0], [2 * REGION, 0], [2 * REGION, REGION], [REGION, REGION], [REGION, 0]]
    (tmp_path / "a.geojson").write_text(json.dumps({"type": "Polygon", "coordinates": [top_right]}))
    out = as_path(tmp_path / "out")

    tile_slide(source_of(scn), TileSettings(include_areas=str(tmp_path)), out, seed=0, device="cpu", threads=1)
    write_qupath_regions(out / "a.geojson", out / "regions/a.parquet")

    (region,) = json.loads((out / "a.geojson").read_text())["features"]
    assert region["geometry"]["coordinates"] == [top_right]
    assert distance(square_of(scn, (ORIGIN[0] + REGION, ORIGIN[1]), 224), IMAGE[:224, REGION : REGION + 224]) < 3


def test_a_folder_of_two_dicom_slides_is_refused_not_halved(real_data, tmp_path):
    folder = shutil.copytree(real_data / "slides/CMU-1-Small-Region-dicom", tmp_path / "export")
    assert source_of(folder).problem is None
    files = list(folder.iterdir())
    series = openslide.OpenSlide(files[0]).properties["dicom.SeriesInstanceUID"].encode()
    other = series[:-1] + (b"2" if series.endswith(b"1") else b"1")
    for file in files:
        (folder / f"other-{file.name}").write_bytes(file.read_bytes().replace(series, other))

    assert "different DICOM series" in source_of(folder).problem
