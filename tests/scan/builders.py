"""Factories for small synthetic scans, and writers for their NIfTI and DICOM files."""

from pathlib import Path

import imagecodecs
import nibabel as nib
import numpy as np
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate

from napari_covid_severity.scan import Scan

RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
MARKER_HU = 700
TILTED_TAGS = {"ImageOrientationPatient": [1, 0, 0, 0, 0.984808, 0.173648]}  # by 10 degrees


def make_phantom(shape=(12, 40, 48), spacing=(5.0, 4.0, 3.5), seed=0):
    """Return a noisy chest with a dense marker at a superior, anterior, right position."""
    z, y, x = np.meshgrid(*(np.linspace(-1, 1, size) for size in shape), indexing="ij")
    hu = np.where(np.hypot(x / 0.9, y / 0.8) < 1, 30.0, -990.0)
    hu[np.hypot((abs(x) - 0.42) / 0.28, y / 0.5) < 1] = -820
    hu[(abs(z + 0.4) < 0.25) & (abs(y + 0.25) < 0.14) & (abs(x + 0.42) < 0.12)] = MARKER_HU
    hu += np.random.default_rng(seed).integers(-30, 31, shape)
    slices, rows, columns = spacing
    affine = [[0, 0, -columns, 90], [0, -rows, 0, 70], [-slices, 0, 0, -110], [0, 0, 0, 1]]
    return Scan(hu, np.array(affine))


def reorient_scan(scan, code):
    """Return the scan's array and affine with axes running towards `code`, such as "LPS"."""
    transform = nib.orientations.ornt_transform(
        nib.orientations.axcodes2ornt("IPL"), nib.orientations.axcodes2ornt(code)
    )
    inverse = nib.orientations.inv_ornt_aff(transform, scan.hu.shape)
    return nib.orientations.apply_orientation(scan.hu, transform), scan.affine @ inverse


def get_marker_position(scan):
    """Return the centroid of the phantom's marker, in RAS millimetres."""
    return nib.affines.apply_affine(scan.affine, np.argwhere(scan.hu > 350).mean(axis=0))


def assert_scans_equal(actual, expected):
    np.testing.assert_array_equal(actual.hu, expected.hu)
    np.testing.assert_allclose(actual.affine, expected.affine, atol=0.02)


def write_nifti(path, array, affine, **fields):
    """Write a volume, then overwrite the header `fields` without validation."""
    image = nib.Nifti1Image(array, affine, dtype=array.dtype)
    if not fields:
        image.to_filename(path)
        return path
    data = image.to_bytes()
    header = nib.Nifti1Header(data[:348], check=False)
    for name, value in fields.items():
        header[name] = value
    path.write_bytes(header.binaryblock + data[348:])
    return path


def make_dicom_slices(scan, code="LPS", *, intercept=-1024, bits=16, signed=False, **tags):
    """Return one CT dataset per plane. `code` gives the directions of columns, rows and files."""
    array, affine = reorient_scan(scan, code)
    affine = RAS_TO_LPS @ affine
    sizes = np.linalg.norm(affine[:3, :2], axis=0)
    series_uid = uid.generate_uid()
    datasets = []
    for index in range(array.shape[2]):
        dataset = Dataset()
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        dataset.SOPClassUID = uid.CTImageStorage
        stored = array[:, :, index].T.astype(int) - intercept
        dataset.set_pixel_data(stored.astype("i2" if signed else "u2"), "MONOCHROME2", bits)
        dataset.update(
            {
                "Modality": "CT",
                "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
                "PatientName": "Invented^Ida",
                "PatientID": "MADE-UP-7",
                "StudyDate": "20210304",
                "StudyInstanceUID": "2.25.1",
                "FrameOfReferenceUID": "2.25.2",
                "SeriesInstanceUID": series_uid,
                "SeriesNumber": 5,
                "InstanceNumber": index + 1,
                "ImagePositionPatient": _round_decimals(affine[:3, 3] + index * affine[:3, 2]),
                "ImageOrientationPatient": _round_decimals((affine[:3, :2] / sizes).T.ravel()),
                "PixelSpacing": _round_decimals(sizes[::-1]),
                "SliceThickness": 5,
                "RescaleSlope": 1,
                "RescaleIntercept": intercept,
            }
        )
        datasets.append(dataset)
    return set_tags(datasets, **tags)


def set_tags(datasets, **tags):
    """Set tags in each dataset; None removes one."""
    for dataset in datasets:
        dataset.update({keyword: value for keyword, value in tags.items() if value is not None})
        for keyword in (keyword for keyword, value in tags.items() if value is None):
            dataset.pop(keyword, None)
    return datasets


def _round_decimals(numbers):
    return [round(float(number), 6) for number in numbers]


def compress_datasets(datasets, syntax):
    for dataset in datasets:
        if syntax == uid.RLELossless:
            dataset.compress(syntax, encoding_plugin="pydicom")
        elif syntax.is_compressed:
            frames = dataset.pixel_array.reshape(-1, dataset.Rows, dataset.Columns)
            dataset.PixelData = encapsulate(
                [_encode_frame(frame, dataset.BitsStored, syntax) for frame in frames],
                has_bot=False,
            )
            dataset["PixelData"].VR = "OB"
        elif not syntax.is_little_endian:
            dataset.PixelData = dataset.pixel_array.byteswap().tobytes()
        dataset.file_meta.TransferSyntaxUID = syntax
    return datasets


def _encode_frame(frame, bits, syntax):
    if syntax == uid.JPEG2000Lossless:
        return imagecodecs.jpeg2k_encode(frame, 0, codecformat="j2k", bitspersample=bits)
    unsigned = frame.view("u2") & (2**bits - 1)
    if syntax == uid.JPEGLSLossless:
        return imagecodecs.jpegls_encode(unsigned)
    return imagecodecs.jpeg8_encode(unsigned, lossless=True, predictor=1, bitspersample=bits)


def make_multi_frame(datasets):
    """Join classic slices into one enhanced CT dataset."""
    groups = {
        "PlanePositionSequence": ("ImagePositionPatient",),
        "PlaneOrientationSequence": ("ImageOrientationPatient",),
        "PixelMeasuresSequence": ("PixelSpacing",),
        "PixelValueTransformationSequence": ("RescaleSlope", "RescaleIntercept"),
    }
    per_frame = [Dataset() for _ in datasets]
    for dataset, frame in zip(datasets, per_frame, strict=True):
        for group, keywords in groups.items():
            item = Dataset()
            for keyword in keywords:
                item.add(dataset.pop(keyword))
            setattr(frame, group, [item])
    enhanced = datasets[0]
    enhanced.SharedFunctionalGroupsSequence = [Dataset()]
    for frame in per_frame:
        enhanced.SharedFunctionalGroupsSequence[0].add(frame.pop("PixelMeasuresSequence"))
    enhanced.PixelData = b"".join(dataset.PixelData for dataset in datasets)
    enhanced.SOPClassUID = uid.EnhancedCTImageStorage
    enhanced.NumberOfFrames = len(datasets)
    enhanced.PerFrameFunctionalGroupsSequence = per_frame
    return [enhanced]


def write_datasets(datasets, directory, prefix="slice"):
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    for index, dataset in enumerate(datasets):
        dataset.save_as(directory / f"{prefix}{index:03}.dcm", enforce_file_format=True)
    return directory


def write_dicom_series(
    scan, directory, code="LPS", *, syntax=uid.ExplicitVRLittleEndian, **options
):
    """Write `scan` as one file per slice. `options` are passed to `make_dicom_slices`."""
    return write_datasets(
        compress_datasets(make_dicom_slices(scan, code, **options), syntax), directory
    )
