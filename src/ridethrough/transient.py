"""Which errors pass by themselves."""

import enum
from collections.abc import Callable

from ridethrough.errors import Error


class Transient(enum.Enum):
    NOT_APPLIED = "not applied"
    """The server refused or rolled back the work."""

    MAYBE_APPLIED = "maybe applied"
    """The work may have been done, as when a connection is lost."""


Classifier = Callable[[BaseException], Transient | None]

classifiers: list[Classifier] = []
"""One for each dialect, added when it is imported."""

_WRAPPERS = ("sqlalchemy.", "django.db.utils")
_DIAGNOSIS = "_ridethrough_transient"


def classify(error: BaseException) -> Transient | None:
    """The kind of a transient error, or None for a permanent one."""
    if isinstance(error, Error):
        return None
    layers = unwrapped(error)
    for layer in layers:
        if hasattr(layer, _DIAGNOSIS):
            diagnosis: Transient | None = getattr(layer, _DIAGNOSIS)
            return diagnosis
    return next(filter(None, (classifier(layers[-1]) for classifier in classifiers)), None)


def unwrapped(error: BaseException) -> list[BaseException]:
    """The error, then whatever a framework made it from, down to the driver's own."""
    layers = [error]
    while type(error).__module__.startswith(_WRAPPERS) and error.__cause__ and error.__cause__ not in layers:
        layers.append(error := error.__cause__)
    return layers


def diagnose(error: BaseException, kind: Transient | None) -> None:
    """Record what the error's code does not tell, such as that its connection turned out dead."""
    setattr(error, _DIAGNOSIS, kind)
