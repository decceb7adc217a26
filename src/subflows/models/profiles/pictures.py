"""The most tokens that a model counts for an image, by the rules in each maker's guide to vision."""

from __future__ import annotations

import math
import struct

Size = tuple[int, int]

USUAL_IMAGE_TOKENS = 1500
"""For an estimate that reads neither the image nor the model's rule."""
PAGE: Size = (1654, 2339)
"""A page of a PDF as a provider draws it, at most: A4 at 200 dots an inch."""
_UNKNOWN: Size = (6400, 4800)  # 30,000 patches, which is the most that OpenAI takes
_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MOST_SEGMENTS = 1000


def _patches(size: Size, side: int) -> int:
    return math.ceil(size[0] / side) * math.ceil(size[1] / side)


def _tiles(size: Size) -> int:
    """Squares of 512 pixels, once the long side is at most 2,048 and the short side at most 768."""
    scale = min(1, 2048 / max(size), 768 / min(size))
    return _patches((math.ceil(size[0] * scale), math.ceil(size[1] * scale)), 512)


def gpt(size: Size) -> float:
    return 85 + 170 * _tiles(size)


def gpt_4o_mini(size: Size) -> float:
    return 2833 + 5667 * _tiles(size)


def small_gpt(size: Size) -> float:
    return 2.46 * min(_patches(size, 32), 1536)


def unscaled_gpt(size: Size) -> float:
    return max(1.2 * _patches(size, 32), gpt(size))


def unscaled_small_gpt(size: Size) -> float:
    return 2.46 * _patches(size, 32)


def claude(size: Size) -> float:
    return min(1.05 * _patches(size, 28), 4800)


def gemini(size: Size) -> float:
    return 4200


def any_model(size: Size) -> float:
    return max(6000, min(_patches(size, 28), 16_384))


def size_of(image: bytes) -> Size:
    """From the header of a PNG, GIF, WebP or JPEG. One that can't be read counts as the largest."""
    try:
        size = _read_size(image)
    except struct.error:
        return _UNKNOWN
    return size if min(size) > 0 else _UNKNOWN


def _read_size(image: bytes) -> Size:
    if image.startswith(b"\x89PNG"):
        return struct.unpack_from(">II", image, 16)
    if image.startswith(b"GIF"):
        return struct.unpack_from("<HH", image, 6)
    if image.startswith(b"RIFF"):
        return _webp_size(image)
    at = 2
    for _ in range(_MOST_SEGMENTS):
        marker, length, height, width = struct.unpack_from(">xBHxHH", image, at)
        if marker in _JPEG_FRAMES:
            return width, height
        at += 1 if marker == 0xFF else 2 + length
    return _UNKNOWN


def _webp_size(image: bytes) -> Size:
    if image[12:16] == b"VP8X":
        width, height = (int.from_bytes(side, "little") for side in struct.unpack_from("3s3s", image, 24))
        return width + 1, height + 1
    if image[12:16] == b"VP8L":
        (bits,) = struct.unpack_from("<I", image, 21)
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    width, height = struct.unpack_from("<HH", image, 26)
    return width & 0x3FFF, height & 0x3FFF
