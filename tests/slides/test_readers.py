import dataclasses
import importlib.util
import io
from functools import partial
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image

from tests.drawn_slides import LAYOUTS, Layout, glass, source_of, tissue, write_repeated_slide, write_slide
from tests.slides.reading import distance, square_of, squares
from wisemae_ray.errors import SlideError
from wisemae_ray.slides.cucim_reader import suits_gpu
from wisemae_ray.slides.opening import open_slide
from wisemae_ray.slides.openslide_reader import openslide_slide
from wisemae_ray.slides.squares import level_for

NO_CUCIM = pytest.mark.skipif(not importlib.util.find_spec("cucim"), reason="cuCIM is not installed")
READERS = ["auto", "openslide", pytest.param("cucim", marks=NO_CUCIM)]
IMAGE = tissue(1103, 1303)


@pytest.fixture(scope="module", params=LAYOUTS)
def drawn(request, tmp_path_factory):
    layout = LAYOUTS[request.param]
    return write_slide(tmp_path_factory.mktemp("slides") / f"slide.{'svs' if layout.aperio else 'tif'}", IMAGE, layout)


@pytest.mark.parametrize("reader", READERS)
def test_readers_give_the_pixels_that_openslide_gives_at_level_0(drawn, reader):
    expected = np.asarray(openslide.OpenSlide(drawn).read_region((579, 379), 0, (724, 724)))[..., :3]

    pixels = square_of(drawn, (579, 379), 724, reader=reader)

    assert np.abs(pixels.astype(int) - expected).max() <= 2
    assert distance(pixels, IMAGE[379:, 579:]) < 4


@pytest.mark.parametrize("reader", READERS)
def test_reduced_levels_are_read_as_stored_and_in_place(drawn, reader):
    pixels = square_of(drawn, (400, 200), 896, 224, reader)

    assert distance(pixels, square_of(drawn, (400, 200), 896, 224, "tifffile")) < 0.5
    assert distance(pixels, cv2.resize(IMAGE[200:1096, 400:1296], (224, 224), interpolation=cv2.INTER_AREA)) < 7


@pytest.mark.parametrize("reader", READERS)
def test_absent_tiles_are_white(tmp_path, reader):
    image = glass(1024, 1024)
    image[512:] = IMAGE[:512, :1024]

    pixels = square_of(write_slide(tmp_path / "sparse.tif", image, "sparse-2x"), (0, 0), 1024, reader=reader)

    assert (pixels[:512] == 255).all()
    assert distance(pixels[512:], image[512:]) < 4


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("layout", ["aperio-jpeg", "aperio-j2k", "lossless"])
@pytest.mark.parametrize(
    ("start", "stop", "noise"), [(0, 1, False), (0.5, 1, False), (0.3, 0.6, False), (0.3, 0.8, True)]
)
def test_a_damaged_tile_is_an_error_and_never_filler(tmp_path, layout, reader, start, stop, noise):
    path = write_slide(tmp_path / ("slide.tif" if layout == "lossless" else "slide.svs"), IMAGE[:600, :600], layout)
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        page = tiff.pages.first
        first, last = (int(page.databytecounts[3] * share) for share in (start, stop))
        file.seek(page.dataoffsets[3] + first)
        file.write(
            np.random.default_rng(0).integers(240, 256, last - first, np.uint8) if noise else bytes(last - first)
        )

    with pytest.raises(SlideError, match=rf"{path.name}: the stored tile at x=0, y=(240|256) is damaged"):
        square_of(path, (0, 0), 600, reader=reader)


def test_damage_is_found_in_the_largest_jpeg_2000_tile_too(tmp_path):
    path = write_slide(tmp_path / "slide.svs", IMAGE[:512, :512], "aperio-j2k")
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        size, offset = max(zip(tiff.pages.first.databytecounts, tiff.pages.first.dataoffsets, strict=True))
        file.seek(offset + size // 3)
        file.write(bytes(size // 3))

    with pytest.raises(SlideError, match="is damaged"):
        square_of(path, (0, 0), 512)


@pytest.mark.parametrize("compression", ["jpeg", "jpeg2000"])
@pytest.mark.parametrize("stored", ["in planes", "with alpha"])
def test_damage_is_found_in_planes_and_in_tiles_with_alpha(tmp_path, compression, stored):
    path, image = tmp_path / "slide.tif", IMAGE[:256, :512]
    options = {"tile": (256, 256), "photometric": "rgb", "compression": compression}
    if stored == "in planes":
        tifffile.imwrite(path, image.transpose(2, 0, 1), planarconfig="separate", **options)
    else:
        four_plain_samples = partial(imagecodecs.jpeg8_encode, colorspace="CMYK", outcolorspace="CMYK")
        encode = four_plain_samples if compression == "jpeg" else imagecodecs.jpeg2k_encode
        tiles = (encode(cv2.cvtColor(half, cv2.COLOR_RGB2RGBA)) for half in np.hsplit(image, 2))
        options["compressionargs"] = {"outcolorspace": "RGB"} if compression == "jpeg" else None
        tifffile.imwrite(path, tiles, shape=(256, 512, 4), dtype="u1", extrasamples=["unassalpha"], **options)
    assert distance(square_of(path, (128, 0), 256), image[:, 128:384]) < 4
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        size, offset = tiff.pages.first.databytecounts[1], tiff.pages.first.dataoffsets[1]
        file.seek(offset + size // 2)
        file.write(bytes(size - size // 2))

    with pytest.raises(SlideError, match="x=256, y=0 is damaged"):
        square_of(path, (128, 0), 256)


@pytest.mark.parametrize(
    "options",
    [{"no_jp2": False}, {"tile_size": (128, 128)}, {"quality_layers": [1] * 20}, {"precinct_size": (32, 32)}],
    ids=["in a JP2 box", "several parts", "many layers", "precincts"],
)
def test_sound_jpeg_2000_of_any_structure_is_not_called_damaged(tmp_path, options):
    def encode(tile):
        Image.fromarray(tile).save(stream := io.BytesIO(), "JPEG2000", **{"no_jp2": True} | options)
        return stream.getvalue()

    image = np.hstack([IMAGE[:256, :256], glass(256, 256)])
    path = write_slide(tmp_path / "slide.svs", image, Layout(encode, 33005, "rgb", factors=(1,), aperio=True))

    assert distance(square_of(path, (128, 0), 256), image[:, 128:384]) < 1


def test_cucim_decodes_on_the_gpu_only_tiles_that_are_stored_in_order(tmp_path):
    in_order = write_slide(tmp_path / "a.tif", IMAGE[:512, :512], "one-level")
    repeated = write_repeated_slide(tmp_path / "b.tif", IMAGE[:512, :512], "one-level", 1024)

    with tifffile.TiffFile(in_order) as first, tifffile.TiffFile(repeated) as second:
        assert suits_gpu(first.pages.first)
        assert not suits_gpu(second.pages.first)


def test_jpeg_2000_with_subsampled_chroma_is_converted_once(tmp_path):
    # As Aperio scanners write it. The tile is tissue(64, 64) through opj_compress, since imagecodecs cannot subsample.
    tile = Path(__file__).with_name("ycbcr-422.j2k").read_bytes()
    layout = Layout(lambda _: tile, 33003, "rgb", tile_px=64, factors=(1,), aperio=True)
    path = write_slide(tmp_path / "slide.svs", IMAGE[:64, :64], layout)

    pixels = square_of(path, (0, 0), 64)

    assert distance(pixels, np.asarray(openslide.OpenSlide(path).read_region((0, 0), 0, (64, 64)))[..., :3]) < 1.5
    assert distance(pixels, tissue(64, 64)) < 4


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    "layout",
    [
        Layout(lambda tile: imagecodecs.jpeg2k_encode(tile, codecformat="J2K", mct=True), 33003, "rgb", aperio=True),
        Layout(lambda tile: imagecodecs.jpeg2k_encode(tile, codecformat="J2K", mct=False), 33005, "rgb", aperio=True),
        dataclasses.replace(
            LAYOUTS["aperio-jpeg"], encode=lambda tile: imagecodecs.jpeg8_encode(tile, subsampling="444")
        ),
    ],
    ids=["RGB called YCbCr", "RGB", "YCbCr called RGB"],
)
def test_the_stream_decides_the_colours_where_it_states_them(tmp_path, layout, reader):
    path = write_slide(tmp_path / "slide.svs", IMAGE[:256, :256], dataclasses.replace(layout, factors=(1,)))

    assert distance(square_of(path, (0, 0), 256, reader=reader), IMAGE[:256, :256]) < 3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"planarconfig": "separate"},
        {"compression": "lzw", "rowsperstrip": 7, "predictor": True},
        {"compression": "jpeg", "rowsperstrip": 32},
        {"compression": "zstd", "tile": (128, 256), "byteorder": ">", "bigtiff": True},
        {"compression": "deflate", "tile": (256, 256), "planarconfig": "separate"},
        {"compression": "webp", "tile": (256, 256)},
        {"compression": "jpeg2000", "tile": (256, 256)},
        {"tile": (64, 64)},
    ],
    ids=str,
)
def test_tiffs_as_other_programs_save_them(tmp_path, options):
    image = IMAGE[:403, :501]
    data = image.transpose(2, 0, 1) if "planarconfig" in options else image
    tifffile.imwrite(tmp_path / "slide.tif", data, photometric="rgb", **options)

    pixels = square_of(tmp_path / "slide.tif", (101, 3), 400)

    assert distance(pixels, image[3:, 101:]) <= (2 if options.get("compression") == "jpeg" else 0)


@pytest.mark.parametrize("reader", ["auto", "openslide"])
def test_transparent_areas_are_white(tmp_path, reader):
    image = np.dstack([IMAGE[:256, :256], np.full((256, 256), 255, np.uint8)])
    image[:100] = 0
    tifffile.imwrite(tmp_path / "slide.tif", image, photometric="rgb", extrasamples=["unassalpha"], tile=(128, 128))

    pixels = square_of(tmp_path / "slide.tif", (0, 0), 256, reader=reader)

    assert (pixels[:100] == 255).all()
    np.testing.assert_array_equal(pixels[100:], IMAGE[100:256, :256])


def test_an_ome_pyramid_is_found_behind_its_label(tmp_path):
    image, options = IMAGE[:1024, :1024], {"photometric": "rgb", "tile": (256, 256)}
    scale = {"PhysicalSizeX": 263, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 263, "PhysicalSizeYUnit": "nm"}
    with tifffile.TiffWriter(tmp_path / "slide.ome.tif") as tiff:
        tiff.write(np.zeros((512, 512, 3), np.uint8), metadata={"Name": "label"}, **options)
        tiff.write(image, subifds=1, metadata=scale, **options)
        tiff.write(image[::4, ::4], subfiletype=1, **options)
    source = source_of(tmp_path / "slide.ome.tif")

    with open_slide(source) as slide:
        assert [level.factor for level in slide.levels] == [1, 4]
        np.testing.assert_array_equal(squares(slide, [(0, 0)], 1024, 256)[0], image[::4, ::4])
    assert source.mpp == 0.263


def test_philips_levels_are_padded_and_its_scale_is_in_xml(tmp_path):
    path = write_slide(tmp_path / "slide.tiff", IMAGE[:1024, :1280], "padded", mpp=None)
    spacings = "".join(
        '<DataObject ObjectType="PixelDataRepresentation"><Attribute Name="DICOM_PIXEL_SPACING">'
        f'"{0.000243 * factor}" "{0.000243 * factor}"</Attribute></DataObject>'
        for factor in LAYOUTS["padded"].factors
    )
    with tifffile.TiffFile(path) as tiff:
        pages = [(page.asarray(), page.subfiletype) for page in tiff.pages]
    xml = f'<DataObject ObjectType="DPUfsImport"><Attribute><Array>{spacings}</Array></Attribute></DataObject>'
    with tifffile.TiffWriter(path) as tiff:
        for pixels, kind in pages:
            tags = {"software": "Philips DP v1.0", "description": "level" if kind else xml, "metadata": None}
            tiff.write(pixels, tile=(256, 256), subfiletype=kind, **tags)
    source = source_of(path)

    with open_slide(source) as slide:
        np.testing.assert_array_equal(squares(slide, [(384, 128)], 896, 224)[0], pages[2][0][32:256, 96:320])
    assert source.mpp == 0.243


@pytest.mark.parametrize(("side", "scored_at"), [(1024, 4), (1027, 1)])
def test_openslide_alone_never_scores_a_level_that_it_interpolates(tmp_path, side, scored_at):
    path = write_slide(tmp_path / "slide.tif", IMAGE[:side, :side], "lossless")
    slide = openslide_slide(openslide.OpenSlide(path), "slide")

    expected = cv2.resize(IMAGE[128:1024, 128:1024], (224, 224), interpolation=cv2.INTER_AREA)
    np.testing.assert_array_equal(squares(slide, [(128, 128)], 896, 224)[0], expected)
    assert level_for(slide, np.array([(128, 128)]), 896, 224).factor == scored_at


def test_a_fractional_level_is_passed_over(tmp_path):
    path = write_slide(tmp_path / "slide.tif", IMAGE, dataclasses.replace(LAYOUTS["lossless"], factors=(1, 2.5)))

    expected = cv2.resize(IMAGE[:896, :896], (224, 224), interpolation=cv2.INTER_AREA)
    np.testing.assert_array_equal(square_of(path, (0, 0), 896, 224), expected)


@pytest.mark.parametrize("name", ["-dicom", ".jpeg.tiff", ".webp.tiff"])
def test_one_real_slide_in_other_formats(real_data, name):
    expected = square_of(real_data / "slides" / "CMU-1-Small-Region.svs", (800, 1500), 700, 175)

    assert distance(square_of(real_data / "slides" / f"CMU-1-Small-Region{name}", (800, 1500), 700, 175), expected) < 7


def test_a_reader_that_cannot_serve_says_so(real_data):
    with pytest.raises(SlideError, match=r"tiles\.reader"):
        square_of(real_data / "slides" / "CMU-1-Small-Region-dicom", (0, 0), 224, reader="tifffile")
    with pytest.raises(SlideError, match="OpenSlide"):
        square_of(real_data / "slides" / "CMU-1-Small-Region.webp.tiff", (0, 0), 224, reader="openslide")
