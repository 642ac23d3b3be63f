"""`covid-severity support`."""

import argparse

from .options import SCAN_HELP, Subparsers, add_json_option, add_model_options, add_read_options


def register_command(commands: Subparsers) -> None:
    """Add the `support` subcommand to `commands`."""
    group = commands.add_parser("support", help="curate a support set")
    actions = group.add_subparsers(title="actions", required=True, metavar="ACTION", dest="action")
    group.set_defaults(run=run_command)

    def add_action(name: str, help_text: str) -> argparse.ArgumentParser:
        parser = actions.add_parser(name, help=help_text, description=help_text)
        parser.add_argument("--support-set", metavar="PATH", help="default: your own set")
        add_json_option(parser)
        add_model_options(parser)
        return parser

    add = add_action("add", "add slices, or relabel them")
    add.add_argument("scans", nargs="+", metavar="SCAN", help=SCAN_HELP)
    add.add_argument("--slice", type=int, metavar="N", help="of a volume, from 0 at the head")
    add.add_argument("--reading", metavar="FILE", help="use this reading's corrected segmentation")
    add_read_options(add)
    relabel = add_action("relabel", "change examples' grade")
    for parser in (add, relabel):
        parser.add_argument("--grade", required=True, help="CT-0 to CT-4, or a class of the set")
        parser.add_argument("--by", metavar="NAME", help="who labelled it (default: your login)")
    add_action("list", "show every example")
    add_action("check", "leave-one-out agreement, and the examples excluded or likely mislabelled")
    for parser in (relabel, add_action("remove", "remove examples")):
        parser.add_argument("keys", nargs="+", metavar="KEY", help="an example's key, from `list`")
    add_action("undo", "undo the last change to the examples")
    add_action("reset", "remove all of your examples")
    add_action("sets", "show your named sets and their paths")
    create = add_action("create", "create a set, named or at --support-set")
    create.add_argument("name", nargs="?", metavar="NAME")
    create.add_argument("--classes", metavar="A,B,...", help="your classes, the healthy one first")
    create.add_argument("--no-bundled", action="store_true", help="omit the bundled examples")
    bundled = add_action("bundled", "use the bundled examples or not")
    bundled.add_argument("state", choices=("on", "off"))
    export = add_action("export", "copy the set to a file for a colleague")
    export.add_argument(
        "--pictures", metavar="DIR", help="also write each image here, to check for burnt-in text"
    )
    import_ = add_action("import", "import a colleague's file as a named set")
    import_.add_argument("--name", help="default: the file's name")
    merge = add_action("merge", "add the examples of a colleague's file to the set")
    for parser in (export, import_, merge):
        parser.add_argument("file", metavar="FILE")


def run_command(options: argparse.Namespace) -> int:
    """Run the `support` action in the parsed `options`, and return the exit status."""
    from .support_actions import SupportActions

    return getattr(SupportActions(options), f"run_{options.action}")() or 0
