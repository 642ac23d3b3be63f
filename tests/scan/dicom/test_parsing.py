"""The parser's guards, and the pydicom internals that they rely on."""

import io
import zlib
from unittest import mock

import pytest
from pydicom import filereader, uid
from scan.builders import compress_datasets, make_dicom_slices, make_phantom

from napari_covid_severity.scan import ScanError
from napari_covid_severity.scan.dicom.parsing import EMPTY_ELEMENT, PIXEL_DATA_TAG, parse_dataset


def encode_slice(syntax):
    (dataset,) = compress_datasets(make_dicom_slices(make_phantom(shape=(1, 32, 32))), syntax)
    dataset.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    return buffer.getvalue()


def get_file_meta_length(content):
    return 144 + int.from_bytes(content[140:144], "little")


def record_read_sizes(content):
    """Return the dataset that pydicom parses from `content`, and the size of each `read`."""
    stream = mock.Mock(wraps=io.BytesIO(content), spec=["read", "seek", "tell"])
    dataset = filereader.read_partial(stream)
    return dataset, [call.args[0] if call.args else -1 for call in stream.read.call_args_list]


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian])
def test_pydicom_reads_element_headers_separately(syntax):
    dataset, sizes = record_read_sizes(encode_slice(syntax))
    assert sizes.count(len(EMPTY_ELEMENT)) >= len(dataset) + len(dataset.file_meta)
    assert min(sizes) >= 0


def test_pydicom_reads_deflated_dataset_at_once():
    _, sizes = record_read_sizes(encode_slice(uid.DeflatedExplicitVRLittleEndian))
    assert sizes.count(-1) == 1
    assert sizes[-1] == -1


def test_stop_callback_runs_at_value_offset():
    stream, values = io.BytesIO(content := encode_slice(uid.ExplicitVRLittleEndian)), {}

    def record_value(tag, length):
        values[tag] = content[stream.tell() : stream.tell() + length]
        return False

    assert parse_dataset(stream, record_value).PixelData == values[PIXEL_DATA_TAG]


def test_inflated_size_limit():
    content = encode_slice(uid.DeflatedExplicitVRLittleEndian)
    size = len(zlib.decompress(content[get_file_meta_length(content) :], -zlib.MAX_WBITS))
    assert parse_dataset(io.BytesIO(content), lambda *_: False, max_inflated_bytes=size).Rows == 32
    with pytest.raises(ScanError, match="too large"):
        parse_dataset(io.BytesIO(content), lambda *_: False, max_inflated_bytes=size - 1)
