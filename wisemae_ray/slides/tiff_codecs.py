"""A TIFF tile's bytes to RGB, in the colour space that the scanner meant."""

import re
from collections.abc import Callable

import cv2
import imagecodecs
import numpy as np
import simplejpeg
from tifffile import COMPRESSION, PHOTOMETRIC, TiffPage

JPEG_2000 = (
    COMPRESSION.APERIO_JP2000_YCBC,
    COMPRESSION.APERIO_JP2000_RGB,
    COMPRESSION.JPEG_2000_LOSSY,
    COMPRESSION.JPEG2000,
)
_JPEG_START = b"\xff\xd8"
_ADOBE_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"  # One more byte follows: 0 is RGB, 1 YCbCr.
_CODESTREAM_START = b"\xff\x4f\xff\x51"
_CODING_STYLE = b"\xff\x52"
_PACKETS_START, _CODESTREAM_END = b"\xff\x93", b"\xff\xd9"
_MARKER_AMONG_PACKETS = re.compile(rb"\xff[\x90\x91\x93-\xff]")

Decoder = Callable[[bytes, int], np.ndarray]
"""Takes a tile's bytes and its index in the page, and gives (height, width, samples) uint8."""


def tile_decoder(page: TiffPage, sample: bytes) -> Decoder:
    """Choose the decoder for a page, of which `sample` is any stored tile."""
    interleaved_colour = page.shaped[-1] == 3
    if page.compression == COMPRESSION.JPEG and interleaved_colour:
        return _jpeg_decoder(page, sample)
    if page.compression in JPEG_2000 and interleaved_colour:
        return _jpeg_2000_decoder(page, sample)
    if page.photometric != PHOTOMETRIC.RGB:
        raise NotImplementedError("YCbCr pixels are read only from JPEG and JPEG 2000 tiles")
    decode, tables = page.decode, page.jpegtables
    return lambda data, index: np.asarray(decode(data, index, jpegtables=tables)[0])[0]


def verify_jpeg(page: TiffPage, data: bytes) -> None:
    """Raise ValueError for a damaged tile, at less than the cost of decoding it."""
    stream = _JPEG_START + (page.jpegtables or b"")[2:-2] + data[2:]
    simplejpeg.decode_jpeg(stream, "GRAY", min_factor=8, min_height=1, min_width=1, strict=True)


def _jpeg_decoder(page: TiffPage, sample: bytes) -> Decoder:
    tables = (page.jpegtables or b"")[2:-2]
    subsampling = simplejpeg.decode_jpeg_header(_JPEG_START + tables + sample[2:])[3]
    # Aperio stores plain RGB and says so only in the TIFF, where libjpeg does not look.
    # Subsampled tiles are YCbCr whatever the TIFF says, and libjpeg lets a JFIF marker win too.
    plain_rgb = page.photometric == PHOTOMETRIC.RGB and subsampling == "444"
    prefix = _JPEG_START + _ADOBE_MARKER + (b"\0" if plain_rgb else b"\1") + tables
    # Strict, or libjpeg would fill a damaged tile with grey.
    return lambda data, _: simplejpeg.decode_jpeg(prefix + data[2:], strict=True)


def _jpeg_2000_decoder(page: TiffPage, sample: bytes) -> Decoder:
    stores_ycbcr = page.compression == COMPRESSION.APERIO_JP2000_YCBC or page.photometric == PHOTOMETRIC.YCBCR
    convert = stores_ycbcr and not _decodes_to_rgb(sample)
    # Some encoders put markers between packets, and then the test says nothing.
    testable = sample.startswith(_CODESTREAM_START) and _packets_look_sound(sample)

    def decode(data: bytes, _: int) -> np.ndarray:
        if testable and not _packets_look_sound(data):
            raise ValueError("its JPEG 2000 packets are cut short or overwritten")
        pixels = imagecodecs.jpeg2k_decode(data, numthreads=1)
        if not convert:
            return pixels
        cv2.mixChannels([pixels], [ycrcb := np.empty_like(pixels)], [0, 0, 1, 2, 2, 1])
        return cv2.cvtColor(ycrcb, cv2.COLOR_YCrCb2RGB)

    return decode


def _packets_look_sound(tile: bytes) -> bool:
    """OpenJPEG decodes overwritten packets to a wrong picture. But sound ones hold no marker, nor a run of zeros."""
    start, end = tile.find(_PACKETS_START) + 2, tile.rfind(_CODESTREAM_END)
    return (
        2 <= start <= end and not _MARKER_AMONG_PACKETS.search(tile, start, end) and bytes(256) not in tile[start:end]
    )


def _decodes_to_rgb(tile: bytes) -> bool:
    """imagecodecs converts colours itself in a JP2 file, after a component transform, and if chroma is subsampled."""
    if not tile.startswith(_CODESTREAM_START):
        return True
    subsampled = tile[46] > 1  # The second component's XRsiz in the SIZ segment.
    transformed = tile[tile.index(_CODING_STYLE, 51) + 8] == 1
    return subsampled or transformed
