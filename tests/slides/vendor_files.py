"""Slides in layouts that only OpenSlide reads, written from its notes on the formats."""

import re
import struct

import cv2
import numpy as np
import tifffile

_SCN_LIGHT = (
    "<scanSettings><objectiveSettings><objective>40</objective></objectiveSettings><illuminationSettings>"
    "<numericalAperture>0.4</numericalAperture><illuminationSource>brightfield</illuminationSource>"
    "</illuminationSettings></scanSettings>"
)
_NM = 250  # In a pixel.


def _reduced(image, factor):
    return cv2.resize(image, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)


def write_scn(path, image, origin, canvas):
    """A Leica file whose scanned area lies at `origin` (x, y) on a `canvas` (width, height) of glass."""

    def described(size, offset, levels):
        dimensions = "".join(
            f'<dimension sizeX="{width}" sizeY="{height}" r="{at}" ifd="{page}"/>'
            for at, (width, height, page) in enumerate(levels)
        )
        view = (
            f'sizeX="{size[0] * _NM}" sizeY="{size[1] * _NM}" offsetX="{offset[0] * _NM}" offsetY="{offset[1] * _NM}"'
        )
        return (
            '<image name="i"><creationDate>2011</creationDate><device model="Leica SCN400" version="1"/>'
            f'<pixels sizeX="{levels[0][0]}" sizeY="{levels[0][1]}">{dimensions}</pixels>'
            f"<view {view}/>{_SCN_LIGHT}</image>"
        )

    height, width = image.shape[:2]
    macro = described(canvas, (0, 0), [(200, 300, 0)])
    scan = described((width, height), origin, [(width, height, 1), (width // 4, height // 4, 2)])
    xml = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection name="c" sizeX="{canvas[0] * _NM}" sizeY="{canvas[1] * _NM}"><barcode>MQ==</barcode>'
        f"{macro}{scan}</collection></scn>"
    )
    stored = {"tile": (512, 512), "compression": "jpeg", "metadata": None}
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        tiff.write(np.full((300, 200, 3), 200, np.uint8), description=xml, **stored)
        for factor in (1, 4):
            scale = {"resolution": (1e7 / _NM / factor,) * 2, "resolutionunit": "CENTIMETER"}
            tiff.write(_reduced(image, factor), **stored, **scale)
    return path


def write_ndpi(path, image):
    """A Hamamatsu file: each level is one JPEG, with restart markers that cut its rows into strips."""
    content, link = bytearray(b"II*\0" + bytes(8)), 4

    def placed(data):
        offset = len(content)
        content.extend(data + bytes(len(data) % 2))
        return offset

    for factor in (1, 4):
        level = _reduced(image, factor)
        height, width = level.shape[:2]
        options = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
        options += [cv2.IMWRITE_JPEG_RST_INTERVAL, width // 16]
        jpeg = cv2.imencode(".jpg", level[..., ::-1], options)[1].tobytes()
        header = jpeg.index(b"\xff\xda") + 2
        scan = header + int.from_bytes(jpeg[header : header + 2])
        strips = [scan, *(scan + found.end() for found in re.finditer(rb"\xff[\xd0-\xd7]", jpeg[scan:]))]
        resolution = placed(struct.pack("<II", 10**7 // _NM // factor, 1))
        tags = [  # Number, type, count, and value or offset.
            *[(256, 4, 1, width), (257, 4, 1, height), (258, 3, 3, placed(struct.pack("<3H", 8, 8, 8)))],
            *[(259, 3, 1, 7), (262, 3, 1, 6), (271, 2, 10, placed(b"Hamamatsu\0")), (273, 4, 1, placed(jpeg))],
            *[(277, 3, 1, 3), (278, 4, 1, height), (279, 4, 1, len(jpeg)), (282, 5, 1, resolution)],
            *[(283, 5, 1, resolution), (296, 3, 1, 3), (305, 2, 9, placed(b"NDP.scan\0")), (65420, 4, 1, 1)],
            *[(65421, 11, 1, int(np.float32(40 / factor).view(np.uint32))), (65424, 9, 1, 0)],
            (65426, 4, len(strips), placed(np.array(strips, "<u4").tobytes())),
        ]
        content[link : link + 8] = struct.pack("<Q", len(content))
        content += struct.pack("<H", len(tags)) + b"".join(struct.pack("<HHII", *tag) for tag in tags)
        link = len(content)
        content += bytes(8 + 4 * len(tags))
    path.write_bytes(content)
    return path
