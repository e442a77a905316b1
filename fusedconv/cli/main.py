"""Parses the command line."""

import argparse
import sys
from collections.abc import Sequence

from fusedconv.cli import bench, cache, demo, info
from fusedconv.cli.errors import CommandError


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m fusedconv")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in (("info", info), ("demo", demo), ("bench", bench), ("cache", cache)):
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    try:
        arguments.run(arguments)
    except CommandError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0
