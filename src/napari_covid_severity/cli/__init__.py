"""The `covid-severity` command. Its modules defer slow imports until a command runs."""

import argparse
import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence

from . import compare, grade, listen, pacs, stage, support, train, view


def build_parser() -> argparse.ArgumentParser:
    """Build the parser. Each subcommand sets `run` to the function that executes it."""
    parser = argparse.ArgumentParser(
        prog="covid-severity",
        description="Grade COVID-19 severity on chest CT. For research; not a medical device.",
    )
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for module in (view, grade, compare, pacs, listen, support, stage, train):
        module.register_command(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, or else in `sys.argv`, and return its exit status."""
    _escape_unencodable_output()
    gc.set_threshold(50_000)  # importing the libraries creates many objects, and no garbage
    atexit.register(_skip_final_collection)
    options = build_parser().parse_args(arguments)
    if options.run is not train.run_command:
        # Our threads already use every core. OpenBLAS's busy-wait, which costs seconds under load.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

    from ..errors import format_error
    from .output import report_error

    try:
        return options.run(options)
    except BrokenPipeError:  # the consumer, such as `head`, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        report_error(format_error(error), as_json=getattr(options, "json", False))
        return 1
    except KeyboardInterrupt:
        return 130


def _skip_final_collection() -> None:
    if "torch" not in sys.modules:  # triton would report every remaining object as leaked
        gc.freeze()


def _escape_unencodable_output() -> None:
    """On Windows, redirected output uses a code page that lacks most non-Latin characters."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")
