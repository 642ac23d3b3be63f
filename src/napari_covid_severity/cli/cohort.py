"""`covid-severity grade --cohort`."""

import argparse
import sys

from tqdm import tqdm

from ..cohort.run import Progress, grade_cohort
from ..errors import USER_ERRORS, UserError
from ..export.result_directory import describe_failures
from .options import create_job, get_read_options
from .output import print_record


def run_cohort(options: argparse.Namespace) -> int:
    """Grade the cohort in the parsed `options`, and return the exit status."""
    with tqdm(bar_format="{percentage:3.0f}%|{bar}| {desc}", desc="Finding the scans") as bar:

        def update_bar(progress: Progress) -> None:
            bar.total, bar.n = progress.total, progress.done
            bar.set_description_str(str(progress))

        try:
            cohort = grade_cohort(
                options.scans,
                options.out,
                options.support_set,
                model=options.model,
                device=options.device,
                exports=options.export,
                anonymous=options.anonymous,
                use_readings=options.use_readings,
                key=options.key,
                scheduler=options.scheduler,
                read_options=get_read_options(options),
                progress=update_bar,
            )
        except USER_ERRORS as error:
            bar.leave = False
            raise UserError(create_job(options).describe_error(error, *options.scans)) from None
    exit_status = 0
    for record in cohort.records():
        if options.json:
            print_record(record, "", as_json=True)
        if message := record.get("error") or describe_failures(record):
            print(f"{record['source']}: {message}", file=sys.stderr)
            exit_status = 1
    print(cohort.format_summary(), file=sys.stderr if options.json else sys.stdout)
    return exit_status
