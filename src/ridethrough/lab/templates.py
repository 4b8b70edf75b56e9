"""Empty data directories to copy, since making one takes far longer."""

import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path

from ridethrough.lab.binaries import Distribution, cached, programs_of, version_of
from ridethrough.lab.processes import Workspace


def template(distribution: Distribution, options: list[str], initialise: Callable[[Path], None]) -> Path:
    """`initialise` makes the directory that it is given, once for each server and list of options."""

    def make(kept: Path) -> None:
        with Workspace() as workspace:
            initialise(data := workspace.folder / "data")
            workspace.remove(kept)
            shutil.copytree(data, kept)

    recipe = repr((programs_of(distribution), version_of(distribution), options))
    return cached(
        f"{distribution.title.lower()}-data-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}", make
    )
