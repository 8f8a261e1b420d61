"""The `ember` command."""

import argparse
import sys

from ember import library
from ember.errors import EmberError


def main() -> int:
    """Run the command line, and return its exit code."""
    parser = argparse.ArgumentParser(prog="ember")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("info", help="load each kernel library and say what it was built for")
    parser.parse_args()
    try:
        for backend, found in library.shipped().items():
            print(f"{backend}: {found.path.name}, built for {' '.join(found.targets)}")
    except EmberError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    return 0
