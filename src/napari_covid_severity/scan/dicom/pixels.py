"""Parallel decoding and rescaling of frames."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray
from pydicom.encaps import generate_frames

from ...concurrency.threads import run_in_threads
from .. import intensity
from ..errors import translate_parser_errors
from ..geometry import Array
from .parsing import PIXEL_DATA_TAG, parse_dataset
from .records import ImageFrame, ImageHeader

SUBJECT = "A slice of this scan"
MAX_TISSUE_HU = 3071
MAX_TRAILING_ZEROS = 2**19


def read_frames(
    frames: Iterable[ImageFrame], callback: Callable[[ImageFrame, NDArray[np.int16]], None]
) -> None:
    """Decode and rescale frames in a thread pool.

    Args:
        frames: The frames to decode.
        callback: Receives each frame and its values, of shape (row_count, column_count). It is
            called from any thread, in any order.
    """
    requested: dict[ImageHeader, dict[int, ImageFrame]] = defaultdict(dict)
    for frame in frames:
        requested[frame.image][frame.index] = frame

    def iter_jobs(image: ImageHeader) -> Iterator[tuple[ImageFrame, bytes]]:
        for index, data in zip(range(image.frame_count), _iter_frame_bytes(image), strict=True):
            if index in requested[image]:
                yield requested[image][index], data

    def decode_frame(job: tuple[ImageFrame, bytes]) -> None:
        frame, data = job
        callback(frame, _apply_rescale(_decode_stored_values(data, frame.image), frame))

    def decode_file(image: ImageHeader) -> None:
        for job in iter_jobs(image):
            decode_frame(job)

    with translate_parser_errors(SUBJECT):
        run_in_threads(decode_file, [image for image in requested if image.frame_count == 1])
        # A multi-frame file is read sequentially by this thread, and decoded by the pool.
        images = (image for image in requested if image.frame_count > 1)
        run_in_threads(decode_frame, (job for image in images for job in iter_jobs(image)))


def _iter_frame_bytes(image: ImageHeader) -> Iterator[bytes]:
    size = image.frame_bytes
    with image.file.open_decompressed() as stream:
        if image.pixel_data_offset is None:
            pixel_data = parse_dataset(stream, lambda tag, _: tag > PIXEL_DATA_TAG).PixelData
            yield from (pixel_data[k * size : (k + 1) * size] for k in range(image.frame_count))
            return
        stream.read(image.pixel_data_offset)  # seeking would disable a zip member's CRC check
        if image.is_encapsulated:
            yield from generate_frames(stream, number_of_frames=image.frame_count)
        else:
            yield from (stream.read(size) for _ in range(image.frame_count))
        while trailing := stream.read(MAX_TRAILING_ZEROS):
            if trailing.count(0) == MAX_TRAILING_ZEROS:  # preallocated by an interrupted copy
                raise ValueError(f"PixelData is followed by {MAX_TRAILING_ZEROS} zero bytes.")


def _decode_stored_values(data: bytes, image: ImageHeader) -> Array:
    if image.is_encapsulated:
        from .codecs import decompress_frame

        plane, bit_depth = decompress_frame(data, image)
    else:
        dtype = f"{'<' if image.is_little_endian else '>'}u{image.bits_allocated // 8}"
        plane, bit_depth = np.frombuffer(data, dtype).reshape(image.shape), image.bits_stored
    plane = plane.astype(f"{'i' if image.is_signed else 'u'}{plane.itemsize}", copy=False)
    # The two shifts clear embedded overlay bits, and sign-extend signed values.
    if unused_bits := plane.itemsize * 8 - bit_depth:
        plane = (plane << unused_bits) >> unused_bits
    return plane


def _apply_rescale(stored: Array, frame: ImageFrame) -> NDArray[np.int16]:
    intercept = frame.intercept or 0
    # Only 8-bit captures are stored inverted; for CT, MONOCHROME1 affects only the display.
    if frame.image.is_monochrome1 and frame.image.bits_stored == 8 and not intercept:
        stored = 255 - stored.astype(np.int16)
    low, high = int(stored.min()), int(stored.max())
    fits_int16 = max(abs(low), high) + abs(intercept) < 2**15
    if frame.slope == 1 and intercept == int(intercept) and fits_int16:  # fast path
        plane = np.add(stored, int(intercept), dtype=np.int16, casting="unsafe")
    else:
        plane = intensity.to_int16(stored * frame.slope + intercept)
    # Low padding values become air in every format; high ones are identified only by this tag.
    if frame.image.padding_value is not None and plane.max() > MAX_TISSUE_HU:
        is_padding = stored.astype(np.uint16) == frame.image.padding_value
        plane[is_padding & (plane > MAX_TISSUE_HU)] = intensity.MISSING_VALUE
    return plane
