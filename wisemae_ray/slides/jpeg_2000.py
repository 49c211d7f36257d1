"""What a JPEG 2000 tile's markers say before it is decoded: whether it is damaged, and what colours it will give."""

import math
import re
import struct

_START, _END = b"\xff\x4f\xff\x51", b"\xff\xd9"
_CODING_STYLE = b"\xff\x52"
_HAS_PRECINCTS, _NUMBERS_PACKETS = 1, 2  # Flags of the coding style.
_PART_START, _PACKETS_START = b"\xff\x90\x00\x0a", b"\xff\x93"
_PACKET_NUMBER = re.compile(rb"\xff\x91\x00\x04..", re.DOTALL)
_MARKER_AMONG_PACKETS = re.compile(rb"\xff[\x90\x91\x93-\xff]")
_ZERO_RUN_BYTES = 256


def verify_jpeg_2000(tile: bytes) -> None:
    """Raise ValueError for overwritten packets, which OpenJPEG would decode to a wrong picture."""
    if _START not in tile or not _packets_look_sound(tile[tile.index(_START) :]):
        raise ValueError("its JPEG 2000 packets are cut short or overwritten")


def decodes_to_rgb(tile: bytes) -> bool:
    """imagecodecs converts colours itself in a JP2 file, after a component transform, and if chroma is subsampled."""
    if not tile.startswith(_START):
        return True
    subsampled = tile[46] > 1  # The second component's XRsiz in the SIZ segment.
    transformed = tile[_style_at(tile) + 8] == 1
    return subsampled or transformed


def _style_at(stream: bytes) -> int:
    return stream.index(_CODING_STYLE, 4 + int.from_bytes(stream[4:6]))


def _packets_look_sound(stream: bytes) -> bool:
    """Sound packets hold no marker, nor a long run of zeros, and their parts end where the stream does."""
    style = _style_at(stream)
    # An empty packet may be one zero byte, so a blank tile rightly holds as many as it has packets.
    zeros = bytes(min(len(stream), max(_ZERO_RUN_BYTES, _most_packets(stream, style) + 1)))
    part, end = stream.find(_PART_START, style), stream.rfind(_END)
    while 0 < part < end and stream.startswith(_PART_START, part):
        length = int.from_bytes(stream[part + 6 : part + 10]) or end - part
        packets = stream[stream.index(_PACKETS_START, part + 12) + 2 : part + length]
        if stream[style + 4] & _NUMBERS_PACKETS:
            packets = _PACKET_NUMBER.sub(b"", packets)
        if _MARKER_AMONG_PACKETS.search(packets) or zeros in packets:
            return False
        part += length
    return part > 0 and stream.startswith(_END, part)


def _most_packets(stream: bytes, style: int) -> int:
    """There is a packet for each layer, component and precinct of each resolution."""
    width, height, components = struct.unpack_from(">II24xH", stream, 8)
    flags, layers, halvings = struct.unpack_from(">BxHxB", stream, style + 4)
    exponents = stream[style + 14 : style + 15 + halvings] if flags & _HAS_PRECINCTS else b"\xff" * (halvings + 1)
    precincts = sum(
        math.ceil(width / 2 ** (halved + sides % 16)) * math.ceil(height / 2 ** (halved + sides // 16))
        for halved, sides in enumerate(reversed(exponents))
    )
    return int(layers * components * precincts)
