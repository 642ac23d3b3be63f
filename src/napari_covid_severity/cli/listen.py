"""`covid-severity listen`."""

import argparse
import signal
import sys
import time
from pathlib import Path

from ..pacs import limits
from .options import Subparsers, add_model_options, add_tls_options

_LOG_FILE, _MAX_LOG_BYTES = "listen.log", 5 * 10**6


def register_command(commands: Subparsers) -> None:
    """Add the `listen` subcommand to `commands`."""
    parser = commands.add_parser("listen", help="grade what a scanner or router sends here")
    parser.add_argument("--port", type=int, required=True, metavar="N")
    parser.add_argument(
        "--allow",
        nargs="+",
        action="extend",
        required=True,
        metavar="CALLING_AE",
        help="the only AE titles that may send",
    )
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="for images, results and the log"
    )
    parser.add_argument("--send", metavar="NAME", help="send each result to this server")
    for option, default, metavar, help_text in (
        ("--host", limits.LOOPBACK_ADDRESS, "ADDRESS", "listen on this address"),
        ("--title", limits.DEFAULT_AE_TITLE, "AE", "the listener's AE title"),
        ("--quiet", limits.QUIET_SECONDS, "SECONDS", "grade this long after a study's last image"),
        ("--keep-days", limits.RETENTION_DAYS, "DAYS", "delete processed images after this long"),
        ("--inbox-gb", limits.INBOX_QUOTA_GB, "GB", "reject images beyond this total size"),
        ("--timeout", limits.IDLE_TIMEOUT_SECONDS, "SECONDS", "disconnect a sender idle this long"),
    ):
        help_text += " (default: %(default)s)"
        parser.add_argument(
            option, type=type(default), default=default, metavar=metavar, help=help_text
        )
    parser.add_argument("--support-set", metavar="PATH", help="default: the model's own examples")
    add_model_options(parser)
    add_tls_options(parser, "accept only senders with a certificate from this authority")
    parser.set_defaults(run=run_command)


def run_command(options: argparse.Namespace) -> int:
    """Run `listen` with the parsed `options`, and return the exit status."""
    import logging.handlers

    from ..job import Job
    from ..pacs.listener import Listener, logger

    names = "port", "allow", "out", "send", "host", "title", "keep_days", "inbox_gb"
    listener = Listener(
        **{name: getattr(options, name) for name in (*names, "ca_file", "certificate", "key")},
        quiet_seconds=options.quiet,
        idle_seconds=options.timeout,
        job=Job(model=options.model, device=options.device, support_set=options.support_set),
    )
    file_handler = logging.handlers.RotatingFileHandler(
        options.out.expanduser() / _LOG_FILE, "a", _MAX_LOG_BYTES, 1, "utf-8", delay=True
    )
    for handler in (logging.StreamHandler(sys.stdout), file_handler):
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logging.raiseExceptions = False  # a full disk would print a traceback for each line
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with listener:
        while True:
            time.sleep(3600)
