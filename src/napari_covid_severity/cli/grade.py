"""`covid-severity grade`."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .options import SCAN_HELP, Subparsers, add_grading_options, create_job, get_lobe_paths

if TYPE_CHECKING:
    from ..job import Job, ProgressCallback


def register_command(commands: Subparsers) -> None:
    """Add the `grade` subcommand to `commands`."""
    parser = commands.add_parser("grade", help="grade scans, or a whole cohort")
    parser.add_argument("scans", nargs="+", metavar="SCAN", help=SCAN_HELP)
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="write each result in a folder here"
    )
    parser.add_argument(
        "--export",
        type=_parse_export_formats,
        action="extend",
        default=[],
        metavar="pdf,dicom",
        help="with --out, also write a PDF report, or DICOM objects: SEG, SR, the PDF, key images",
    )
    parser.add_argument(
        "--regions", action="store_true", help="also print the regional table and the findings"
    )
    parser.add_argument("--reading", metavar="FILE", help="apply a reading saved from the viewer")
    add_grading_options(parser)
    cohorts = parser.add_argument_group("cohorts")
    cohorts.add_argument(
        "--cohort",
        action="store_true",
        help="each SCAN is a folder of studies or a list of them; write two tables in --out",
    )
    cohorts.add_argument("--scheduler", metavar="ADDRESS", help="run it on this Dask cluster")
    cohorts.add_argument(
        "--key", type=Path, metavar="FILE", help="write the source of each alias to this file"
    )
    parser.set_defaults(run=run_command)


def run_command(options: argparse.Namespace) -> int:
    """Run `grade` with the parsed `options`, and return the exit status."""
    _validate_options(options)
    if options.cohort:
        from .cohort import run_cohort

        return run_cohort(options)
    return _grade_scans(options)


def _parse_export_formats(text: str) -> list[str]:
    formats = text.lower().replace(",", " ").split()
    if not formats or set(formats) - {"pdf", "dicom"}:
        raise argparse.ArgumentTypeError(f"expected pdf, dicom or pdf,dicom; got {text!r}")
    return formats


def _validate_options(options: argparse.Namespace) -> None:
    """Reject an option that would be silently ignored, or that conflicts with another."""
    for option, required in (
        ("export", "out"),
        ("cohort", "out"),
        ("scheduler", "cohort"),
        ("key", "cohort"),
    ):
        if getattr(options, option) and not getattr(options, required):
            options.usage_error(f"--{option} needs --{required}")
    if options.anonymous and "dicom" in options.export:
        options.usage_error("--anonymous conflicts with --export dicom, which names the patient")
    if options.reading and (options.cohort or options.use_readings):
        options.usage_error("--reading is for one scan; for several, give only --use-readings")
    if options.cohort and options.lobes:
        options.usage_error("a cohort takes its lobe masks from a column 'lobes' of its list")


def _grade_scans(options: argparse.Namespace) -> int:
    from ..export.result_directory import describe_failures
    from ..job import open_batch_worker
    from .output import print_record, process_scans, show_slice_progress

    lobe_paths, job = iter(get_lobe_paths(options)), create_job(options)
    inputs = [*options.scans, *options.lobes]
    if options.out:
        job.check_output_directory(options.out, map(job.get_directory_name, options.scans), inputs)

    def process_scan(source: str) -> int:
        arguments = job, source, options.out, next(lobe_paths), options.regions
        with show_slice_progress(hidden=options.json) as progress:
            record, text = call_in_worker(_run_job, *arguments, progress=progress)
        print_record(record, text, as_json=options.json)
        if failures := describe_failures(record):
            print(f"{record['source']}: {failures}", file=sys.stderr)
        return 1 if failures else 0

    with open_batch_worker(use_subprocess=len(options.scans) > 1) as call_in_worker:
        return process_scans(
            options.scans,
            process_scan,
            as_json=options.json,
            get_display_name=job.get_display_name,
            describe_error=lambda error: job.describe_error(error, *inputs),
        )


def _run_job(
    job: "Job",
    source: str,
    output_directory: Path | None,
    lobe_path: str | None,
    with_regions: bool,
    progress: "ProgressCallback",
) -> tuple[dict[str, Any], str]:
    """Return only the JSON record and its text, which are cheap to send from a worker process."""
    from ..export.result_directory import describe_backup
    from ..export.text import findings, tables

    result, regions, record = job.run(source, output_directory, lobes=lobe_path, progress=progress)
    lines = [findings.format_summary(result, record["source"], regions)]
    if with_regions or lobe_path:
        table = tables.format_table(tables.build_region_rows(regions))
        lines += ["", table, "", record["findings"]]
    if record["folder"]:
        lines.append(f"  Written to {record['folder']}")
    if backup_message := describe_backup(record):
        lines.append(f"  {backup_message}")
    return record, "\n".join(lines)
