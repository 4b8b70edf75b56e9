"""The commands, gathered under one name."""

import logging

import typer

from ridethrough.cli import drills, upkeep
from ridethrough.cli.discreet import DiscreetGroup

# Typer's own tracebacks would show local variables, and so passwords.
app = typer.Typer(
    cls=DiscreetGroup, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
app.add_typer(drills.commands)
app.add_typer(upkeep.commands)


@app.callback()
def _start() -> None:
    """Exactly-once database transactions through failover."""
    logging.getLogger("ridethrough").addHandler(logging.NullHandler())  # the commands report for themselves
