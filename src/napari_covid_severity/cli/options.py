"""Options that several commands share, and the job that they describe."""

import argparse
from typing import TYPE_CHECKING, Any

from ..model.devices import DEVICES

if TYPE_CHECKING:
    from ..job import Job

type Subparsers = argparse._SubParsersAction[argparse.ArgumentParser]
SCAN_HELP = "DICOM, NIfTI, NRRD, MetaImage, TIFF, PNG or JPEG: a file, a folder, a zip or a tar"


def add_read_options(parser: argparse.ArgumentParser) -> None:
    """Add the options of `read_scan` to `parser`."""
    group = parser.add_argument_group("metadata that a file lacks")
    group.add_argument("--series", metavar="N", help="which DICOM series, by number or UID")
    group.add_argument(
        "--lung-window", action="store_true", help="8-bit values are a lung window, -1350 to 150 HU"
    )
    group.add_argument(
        "--intercept", type=float, metavar="HU", help="add this to values without a rescale: -1024"
    )
    group.add_argument("--orientation", metavar="CODE", help="axes of a file that lacks them: LPS")
    group.add_argument(
        "--spacing",
        type=float,
        nargs=3,
        metavar=("X", "Y", "Z"),
        help="millimetres along the axes of a file without a true voxel size: 0.7 0.7 5",
    )
    group.add_argument(
        "--true-axes",
        metavar="CODE",
        help="where slices, rows and columns run if the file's orientation is wrong; IPL if right",
    )


def get_read_options(options: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments for `read_scan` from the parsed `options`."""
    return {
        name: getattr(options, name)
        for name in ("series", "lung_window", "intercept", "orientation", "spacing", "true_axes")
    }


def add_model_options(parser: argparse.ArgumentParser) -> None:
    """Add --model and --device to `parser`."""
    parser.add_argument("--model", metavar="FOLDER", help="default: the bundled model")
    parser.add_argument(
        "--device",
        default="auto",
        choices=DEVICES,
        help="auto takes a GPU if there is one; cpu is int8, cpu-float full precision",
    )


def add_json_option(parser: argparse.ArgumentParser) -> None:
    """Add --json to `parser`."""
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")


def add_tls_options(parser: argparse.ArgumentParser, ca_file_help: str) -> None:
    """Add --certificate, --key and --ca-file, whose help is `ca_file_help`, to `parser`."""
    group = parser.add_argument_group("TLS, from PEM files")
    group.add_argument("--ca-file", metavar="FILE", help=ca_file_help)
    group.add_argument("--certificate", metavar="FILE", help="this computer's certificate")
    group.add_argument("--key", metavar="FILE", help="its key, if that is not in the same file")


def add_grading_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `grade` and `compare` share to `parser`."""
    parser.add_argument("--support-set", metavar="PATH", help="default: only the model's examples")
    parser.add_argument(
        "--use-readings",
        action="store_true",
        help="apply the corrections that you made to these scans in the viewer",
    )
    parser.add_argument(
        "--lobes",
        action="append",
        default=[],
        metavar="MASK",
        help="lobes from lungmask or TotalSegmentator, instead of the estimate; one for each SCAN",
    )
    parser.add_argument(
        "--anonymous",
        action="store_true",
        help="keep the patient, the headers' text and the paths out of results and errors",
    )
    add_json_option(parser)
    add_model_options(parser)
    add_read_options(parser)
    parser.set_defaults(usage_error=parser.error, reading=None, export=[])


def get_lobe_paths(options: argparse.Namespace) -> list[str | None]:
    """Return the lobe mask's path, or None, for each scan in the parsed `options`."""
    scan_count = len(options.scans)
    if options.lobes and len(options.lobes) != scan_count:
        options.usage_error(f"give --lobes once for each of the {scan_count} scans, in order")
    return options.lobes or [None] * scan_count


def create_job(options: argparse.Namespace) -> "Job":
    """Create the job from `options` that were parsed with `add_grading_options`."""
    from ..job import Job
    from ..store.reading import Reading

    return Job(
        read_options=get_read_options(options),
        model=options.model,
        device=options.device,
        support_set=options.support_set,
        reading=options.reading,
        readings_directory=Reading.get_default_directory() if options.use_readings else None,
        exports=options.export,
        anonymous=options.anonymous,
    )
