"""The `ridethrough` command."""

import sys

from ridethrough.errors import Error, SetupError


def main() -> None:
    try:
        from ridethrough.cli.commands import app
    except (ModuleNotFoundError, SetupError):
        sys.exit("The ridethrough command needs its extra: pip install 'ridethrough[drill]'")
    try:
        app()
    except Error as error:
        sys.exit(f"ridethrough: {error}")
