"""Decompression of encapsulated frames.

imagecodecs releases the GIL and raises on a corrupt stream, whereas GDCM holds the GIL and can
abort the process.
"""

import struct
from itertools import pairwise

import imagecodecs
import numpy as np
from pydicom import uid

from ..errors import ScanError
from ..geometry import Array
from .records import ImageHeader

START_OF_FRAME_MARKERS = (0xC0, 0xC1, 0xC2, 0xC3, 0xF7)  # the JPEG processes, and JPEG-LS
END_OF_IMAGE = b"\xff\xd9"


def decompress_frame(data: bytes, image: ImageHeader) -> tuple[Array, int]:
    """Decompress one frame.

    Args:
        data: The frame's encapsulated bytes.
        image: Header that supplies the transfer syntax, shape and bit depth.

    Returns:
        An integer array of shape `image.shape`, and the number of significant low bits.
    """
    if image.transfer_syntax == uid.RLELossless:
        return _decode_rle(data, image), image.bits_stored
    if image.transfer_syntax in uid.JPEG2000TransferSyntaxes:
        # Lossy JPEG 2000 can exceed BitsStored, so use the codestream's precision.
        precision = _validate_jpeg_2000(data, image)
        return imagecodecs.jpeg2k_decode(data, numthreads=1), precision
    if image.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        precision = _validate_jpeg(data, image)
        return imagecodecs.jpegls_decode(data), min(precision, image.bits_stored)
    if image.transfer_syntax in uid.JPEGTransferSyntaxes:
        precision = _validate_jpeg(data, image)
        return _decode_jpeg(data, precision), min(precision, image.bits_stored)
    raise ScanError(
        "The slices are compressed with an unsupported transfer syntax. Export the scan again, "
        "uncompressed or as JPEG Lossless."
    )


def _decode_rle(data: bytes, image: ImageHeader) -> Array:
    """Decode one PackBits segment per byte of a value, most significant first.

    `imagecodecs.dicomrle_decode` does not validate the offsets, and crashes on corrupt ones.
    """
    segment_count, *offsets = struct.unpack_from("<16I", data)
    if segment_count != (expected_count := image.bits_allocated // 8):
        raise ValueError(f"RLE segment count is {segment_count}; expected {expected_count}.")
    pixel_count = image.frame_bytes // segment_count
    pixel_bytes = np.empty((pixel_count, segment_count), np.uint8)
    for index, (start, end) in enumerate(pairwise([*offsets[:segment_count], len(data)])):
        segment = imagecodecs.packbits_decode(data[start:end])
        if len(segment) not in (pixel_count, pixel_count + 1):
            raise ValueError(f"RLE segment length is {len(segment)}; expected {pixel_count}.")
        pixel_bytes[:, index] = np.frombuffer(segment, np.uint8, pixel_count)
    return pixel_bytes.view(f">u{segment_count}").reshape(image.shape)


def _decode_jpeg(data: bytes, precision: int) -> Array:
    plane = imagecodecs.jpeg8_decode(data)  # `jpeg_decode` falls back to a decoder that can crash
    # libjpeg silently outputs mid-grey once it runs out of data. Padding of -32768 is mid-grey too,
    # but appended data changes the output only if the stream is truncated.
    if (plane[-1] == 1 << (precision - 1)).all():
        extended = data[: data.rindex(END_OF_IMAGE)] + bytes(plane.nbytes) + END_OF_IMAGE
        if not np.array_equal(imagecodecs.jpeg8_decode(extended), plane):
            raise ValueError("The JPEG scan data ends before the last row.")
    return plane


def _validate_jpeg(data: bytes, image: ImageHeader) -> int:
    """Check the stream's end marker and dimensions, and return its precision."""
    if END_OF_IMAGE not in data[-256:] and not data.rstrip(b"\0\xff").endswith(END_OF_IMAGE):
        raise ValueError("The JPEG stream has no end-of-image marker.")
    offset = 2
    while data[offset + 1] not in START_OF_FRAME_MARKERS:
        is_fill_byte = data[offset + 1] == 0xFF
        offset += 1 if is_fill_byte else 2 + int.from_bytes(data[offset + 2 : offset + 4], "big")
    precision, *shape = struct.unpack_from(">BHHB", data, offset + 4)
    if shape != [*image.shape, 1]:
        raise ValueError(f"JPEG frame shape is {shape}; expected {[*image.shape, 1]}.")
    return precision


def _validate_jpeg_2000(data: bytes, image: ImageHeader) -> int:
    """Check the codestream's dimensions, and return its precision."""
    start = data.index(b"\xff\x4f\xff\x51")  # not always 0: some files use a JP2 container
    right, bottom, left, top, components, depth = struct.unpack_from(">4I16xHB", data, start + 8)
    if (shape := (bottom - top, right - left, components)) != (*image.shape, 1):
        raise ValueError(f"JPEG 2000 frame shape is {shape}; expected {(*image.shape, 1)}.")
    return (depth & 0x7F) + 1
