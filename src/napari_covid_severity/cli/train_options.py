"""Options that several recipes share. Imports stay light, so that --help is quick."""

import argparse
from pathlib import Path

from ..classification.grades import GRADES


def parse_positive_int(text: str) -> int:
    """Parse `text` as an integer of at least 1."""
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"expected 1 or more, got {number}")
    return number


def parse_fraction(text: str) -> float:
    """Parse `text` as a float in [0, 1)."""
    if not 0 <= (number := float(text)) < 1:
        raise argparse.ArgumentTypeError(f"expected a fraction from 0 to below 1, got {text}")
    return number


def add_data_options(parser: argparse.ArgumentParser) -> None:
    """Add the data argument and its read options to `parser`."""
    group = parser.add_argument_group("data")
    group.add_argument(
        "data",
        type=Path,
        metavar="DATA",
        help="MosMedData's folder, folders by class, a CSV of scans or slices, or a support set",
    )
    group.add_argument("--lung-window", action="store_true", help="8-bit values are a lung window")
    group.add_argument(
        "--slices-per-scan",
        type=parse_positive_int,
        default=15,
        metavar="N",
        help="of a graded volume (15)",
    )
    group.add_argument("--test", metavar="COLUMN=VALUES", help="the cases to report on: fold=4")


def add_split_options(parser: argparse.ArgumentParser, validation_fraction: float = 0.15) -> None:
    """Add the data and split options to `parser`; `validation_fraction` is a default."""
    add_data_options(parser)
    group = parser.add_argument_group("splitting by patient")
    group.add_argument("--test-data", type=Path, metavar="DATA", help="report on other data")
    group.add_argument(
        "--test-share",
        type=parse_fraction,
        default=0.2,
        metavar="S",
        help="without the above (0.2)",
    )
    group.add_argument(
        "--validation-share",
        type=parse_fraction,
        default=validation_fraction,
        metavar="S",
        help=f"of the rest, for early stopping ({validation_fraction})",
    )
    group.add_argument("--seed", type=int, default=0, metavar="N", help="(0)")


def add_run_options(parser: argparse.ArgumentParser, validation_fraction: float = 0.15) -> None:
    """Add --out, --base and the split options to `parser`; `validation_fraction` is a default."""
    add_split_options(parser, validation_fraction)
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="FOLDER",
        help="the model folder to write; the same command resumes an unfinished one",
    )
    parser.add_argument(
        "--base", type=Path, metavar="FOLDER", help="the model to build on (the bundled one)"
    )


def add_classes_option(parser: argparse.ArgumentParser) -> None:
    """Add --classes to `parser`."""
    parser.add_argument(
        "--classes",
        nargs="+",
        default=list(GRADES),
        metavar="NAME",
        help="some of the grades, or classes of your own with the healthy one first",
    )


def add_readings_option(parser: argparse.ArgumentParser) -> None:
    """Add --use-readings to `parser`."""
    parser.add_argument(
        "--use-readings",
        action="store_true",
        help="learn masks from the corrections saved for these scans, in the viewer or in the "
        "files of a 'reading' column",
    )


def add_weights_option(parser: argparse.ArgumentParser) -> None:
    """Add --weights to `parser`."""
    parser.add_argument(
        "--weights",
        default="imagenet",
        metavar="SOURCE",
        help="initial encoder weights: imagenet (downloaded), random, or a safetensors file",
    )


def add_pair_options(parser: argparse.ArgumentParser, learning_rate: float) -> None:
    """Add the options of pair training to `parser`; `learning_rate` is a default."""
    add_classes_option(parser)
    parser.add_argument(
        "--epochs", type=parse_positive_int, default=50, metavar="N", help="at most (50)"
    )
    parser.add_argument(
        "--patience",
        type=parse_positive_int,
        default=5,
        metavar="N",
        help="validations without gain (5)",
    )
    parser.add_argument(
        "--learning-rate", type=float, default=learning_rate, metavar="R", help=f"({learning_rate})"
    )
