"""`covid-severity pacs`."""

import argparse
import sys
from collections.abc import Mapping
from pathlib import Path

from .. import pacs
from ..pacs import limits
from .options import Subparsers, add_json_option, add_tls_options


def register_command(commands: Subparsers) -> None:
    """Add the `pacs` subcommand to `commands`."""
    parser = commands.add_parser("pacs", help="find and fetch scans, and send results")
    actions = parser.add_subparsers(title="actions", required=True, metavar="ACTION")
    parsers = {}
    for name, run, help_text in (
        ("add", _add_server, "add a server"),
        ("list", _list_servers, "show the servers"),
        ("remove", _remove_server, "remove a server and its secret"),
        ("login", _save_secret, "store a server's password or token in the system's keyring"),
        ("echo", _send_echo, "check that a server responds"),
        ("find", _find_series, "list CT series, newest first"),
        ("fetch", _fetch_series, "download a series"),
        ("send", _send_result, "send a scan's result to its study"),
    ):
        parsers[name] = action = actions.add_parser(name, help=help_text, description=help_text)
        if name != "list":
            action.add_argument("name", metavar="NAME", help="your name for the server")
        add_json_option(action)
        action.set_defaults(run=run)
    _add_server_options(parsers["add"])
    find, fetch = parsers["find"], parsers["fetch"]
    find.add_argument("--patient", default="", metavar="ID", help="the whole patient ID")
    find.add_argument(
        "--name",
        default="",
        dest="patient_name",
        metavar="TEXT",
        help="parts of the patient's name",
    )
    find.add_argument("--accession", default="", metavar="NUMBER")
    find.add_argument(
        "--date", default="", metavar="FROM-TO", help="a day or a range: 20210301-20210331"
    )
    fetch.add_argument("series", metavar="SERIES_UID")
    fetch.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="the series gets a folder here"
    )
    fetch.add_argument("--study", default="", metavar="UID", help="for a server that needs it")
    parsers["send"].add_argument("folder", type=Path, metavar="FOLDER", help="a result folder")


def _add_server_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "url", metavar="URL", help="http(s)://HOST/PATH for DICOMweb, or dicom(s)://AE@HOST:PORT"
    )
    parser.add_argument("--user", help="sign in with a password, and not a token")
    parser.add_argument(
        "--timeout",
        type=float,
        default=limits.IDLE_TIMEOUT_SECONDS,
        metavar="SECONDS",
        help="how long the server may be idle (default: %(default)g)",
    )
    dimse = parser.add_argument_group("classic DICOM")
    dimse.add_argument(
        "--title",
        default=limits.DEFAULT_AE_TITLE,
        metavar="AE",
        help="our AE title (default: %(default)s)",
    )
    dimse.add_argument(
        "--move-port", type=int, metavar="N", help="fetch by C-MOVE to this port, and not by C-GET"
    )
    dimse.add_argument(
        "--move-from", metavar="AE", help="the AE title that delivers, if it is not the server's"
    )
    add_tls_options(parser, "trust this authority, instead of the system's")


def _print_result(options: argparse.Namespace, record: Mapping[str, object], text: str) -> int:
    from .output import print_record

    print_record(record, text, as_json=options.json)
    return 0


def _add_server(options: argparse.Namespace) -> int:
    names = "user", "timeout", "move_port", "move_from", "ca_file", "certificate", "key"
    settings = {name: getattr(options, name) for name in names}
    server = pacs.add_server(options.name, options.url, own_title=options.title, **settings)
    return _print_result(options, vars(server), f"Added {server.name}.")


def _list_servers(options: argparse.Namespace) -> int:
    for server in pacs.list_servers():
        _print_result(options, vars(server), f"{server.name}  {server.url}")
    return 0


def _remove_server(options: argparse.Namespace) -> int:
    pacs.remove_server(options.name)
    return _print_result(options, {"name": options.name}, f"Removed {options.name}.")


def _save_secret(options: argparse.Namespace) -> int:
    from getpass import getpass

    server = pacs.server_named(options.name)
    prompt = f"Password for {server.user}: " if server.user else "Token: "
    secret = getpass(prompt) if sys.stdin.isatty() else sys.stdin.readline().strip("\r\n")
    pacs.save_secret(server.name, secret)
    return _print_result(options, {"name": server.name}, "Stored in the system's keyring.")


def _send_echo(options: argparse.Namespace) -> int:
    pacs.echo(options.name)
    return _print_result(options, {"name": options.name}, f"{options.name} answers.")


def _find_series(options: argparse.Namespace) -> int:
    matches = pacs.find(
        options.name,
        patient=options.patient,
        name=options.patient_name,
        accession=options.accession,
        dates=options.date,
    )
    for series in matches:
        record = series.to_dict()
        cells = [record[key] for key in ("date", "patient_id", "patient_name", "description")]
        cells += [series.images and f"{series.images} images", series.series_uid]
        _print_result(options, record, "  ".join(cell or "-" for cell in cells))
    if not matches:
        print("No CT series was found.", file=sys.stderr)
    return 0


def _fetch_series(options: argparse.Namespace) -> int:
    from .output import show_slice_progress

    with show_slice_progress(hidden=options.json) as progress:
        directory = pacs.fetch(
            options.name, options.series, options.out, study_uid=options.study, progress=progress
        ).absolute()
    record = {"folder": str(directory), "images": len(list(directory.glob("image-*.dcm")))}
    return _print_result(options, record, str(directory))


def _send_result(options: argparse.Namespace) -> int:
    try:
        stored = pacs.send(options.name, options.folder)
    except pacs.RefusedError as error:
        if not options.json:
            raise
        refused = {name: failure.reason for name, failure in error.refused.items()}
        _print_result(
            options, {"stored": error.stored, "refused": refused, "error": str(error)}, ""
        )
        return 1
    text = f"{options.name} stored {', '.join(stored)}."
    return _print_result(options, {"stored": stored, "refused": {}}, text)
