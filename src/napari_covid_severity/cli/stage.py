"""`covid-severity stage`."""

import argparse

from .options import (
    SCAN_HELP,
    Subparsers,
    add_json_option,
    add_model_options,
    add_read_options,
    get_read_options,
)


def register_command(commands: Subparsers) -> None:
    """Add the `stage` subcommand to `commands`."""
    parser = commands.add_parser("stage", help="stage: healthy, early, progressive or severe")
    parser.add_argument("scans", nargs="+", metavar="SCAN", help=SCAN_HELP)
    parser.add_argument(
        "--densenet",
        metavar="FOLDER",
        help="holds DenseNet201's model.safetensors (default: from the Hugging Face hub)",
    )
    parser.add_argument(
        "--slice", type=int, metavar="N", help="stage only this slice, counted from 0 at the head"
    )
    add_json_option(parser)
    add_model_options(parser)
    add_read_options(parser)
    parser.set_defaults(run=run_command)


def run_command(options: argparse.Namespace) -> int:
    """Run `stage` with the parsed `options`, and return the exit status."""
    from ..job import Job
    from ..staging.pipeline import Stager
    from .output import print_record, process_scans

    job = Job(read_options=get_read_options(options), model=options.model, device=options.device)

    def stage_scan(source: str) -> None:
        scan = job.read_scan(source)
        stager = Stager(options.model, options.densenet, options.device)
        staging = stager.stage(job.grade_scan(scan), options.slice)
        text = f"{source}\n  " + staging.format_summary().replace("\n", "\n  ")
        print_record(staging.to_dict() | {"source": source}, text, as_json=options.json)

    return process_scans(options.scans, stage_scan, as_json=options.json)
