"""`covid-severity view`."""

import argparse
import os
import sys

from .options import SCAN_HELP, Subparsers, add_model_options, add_read_options, get_read_options


def register_command(commands: Subparsers) -> None:
    """Add the `view` subcommand to `commands`."""
    parser = commands.add_parser("view", help="open a scan in napari")
    parser.add_argument(
        "scan",
        nargs="?",
        metavar="SCAN",
        help=f"{SCAN_HELP}; or a folder of patients, for the worklist (default: a synthetic chest)",
    )
    parser.add_argument("--support-set", metavar="PATH", help="default: the set that you used last")
    add_model_options(parser)
    add_read_options(parser)
    parser.set_defaults(run=run_command)


def run_command(options: argparse.Namespace) -> int:
    """Run `view` with the parsed `options`, and return the exit status."""
    has_display = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if sys.platform == "linux" and not has_display:
        return _print_grading(options)
    from ..viewer.launch import launch_viewer

    launch_viewer(
        options.scan, get_read_options(options), options.model, options.device, options.support_set
    )
    return 0


def _print_grading(options: argparse.Namespace) -> int:
    from ..export.text.findings import format_summary
    from ..job import Job
    from ..scan.sample import synthetic_scan

    print("There is no display, so here is the grading as text.", file=sys.stderr)
    job = Job(
        read_options=get_read_options(options),
        model=options.model,
        device=options.device,
        support_set=options.support_set,
    )
    scan = job.read_scan(options.scan) if options.scan else synthetic_scan()
    print(format_summary(job.grade_scan(scan)))
    return 0
