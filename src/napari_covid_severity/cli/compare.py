"""`covid-severity compare`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from .options import SCAN_HELP, Subparsers, add_grading_options, create_job, get_lobe_paths

if TYPE_CHECKING:
    from ..followup.comparison import FollowUp


def register_command(commands: Subparsers) -> None:
    """Add the `compare` subcommand to `commands`."""
    parser = commands.add_parser(
        "compare", help="follow one patient: new, resolved and persistent disease"
    )
    parser.add_argument(
        "scans", nargs="+", metavar="SCAN", help=f"{SCAN_HELP}; oldest first unless all have dates"
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="write the PDF report and JSON in a folder here"
    )
    parser.add_argument(
        "--same-patient",
        action="store_true",
        help="confirm that scans with different patient IDs are of one patient",
    )
    add_grading_options(parser)
    parser.set_defaults(run=run_command)


def run_command(options: argparse.Namespace) -> int:
    """Run `compare` with the parsed `options`, and return the exit status."""
    if len(options.scans) < 2:
        options.usage_error("give two or more scans")
    from ..export.followup import build_follow_up_record, write_follow_up
    from ..export.path_validation import check_output_directory
    from ..export.text import findings, tables
    from ..export.text.followup import build_change_rows, get_change_volume_footnotes
    from .output import print_record

    if options.out:
        check_output_directory(options.out.expanduser())
    follow_up = _grade_scans(options)
    record = build_follow_up_record(follow_up, anonymous=options.anonymous)
    record["folder"] = None
    lines = [f"Scan {n}: {scan['source']}" for n, scan in enumerate(record["scans"], start=1)]
    lines += ["", tables.format_table(build_change_rows(follow_up))]
    lines += [*get_change_volume_footnotes(follow_up), "", record["findings"]]
    lines += [*(f"Warning: {warning}" for warning in record["warnings"]), findings.RESEARCH_ONLY]
    if options.out:
        record["folder"] = str(write_follow_up(follow_up, options.out, anonymous=options.anonymous))
        lines.append(f"Written to {record['folder']}")
    print_record(record, "\n".join(lines), as_json=options.json)
    return int(any(result.lobe_mask_error for result in follow_up.results))


def _grade_scans(options: argparse.Namespace) -> "FollowUp":
    from ..errors import USER_ERRORS, UserError
    from ..followup.comparison import DifferentPatientsError, FollowUp, check_same_patient
    from ..job import load_lobe_mask
    from ..measurement.lobe_mask import LobeMask
    from ..results.result import Result
    from .output import show_slice_progress

    job = create_job(options)
    results: list[Result] = []
    lobe_masks: list[LobeMask | None] = []
    for source, lobe_path in zip(options.scans, get_lobe_paths(options), strict=True):
        try:
            scan = job.read_scan(source)
            if not options.same_patient:  # fail before the slow inference
                check_same_patient([*(result.scan for result in results), scan])
            with show_slice_progress(hidden=options.json) as progress:
                result, lobe_mask = load_lobe_mask(job.grade_scan(scan, progress), lobe_path)
            results.append(result)
            lobe_masks.append(lobe_mask)
        except DifferentPatientsError as error:
            raise UserError(f"{error} If they are of one patient, add --same-patient.") from error
        except USER_ERRORS as error:
            message = job.describe_error(error, source, lobe_path)
            raise UserError(f"Scan {len(results) + 1}: {message}") from error
    return FollowUp(results, lobe_masks, same_patient=options.same_patient)
