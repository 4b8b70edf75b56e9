"""A span and a duration for each call. An error's text may quote data or a token, so none is recorded."""

import time
from collections.abc import Coroutine
from typing import Any, TypeVar

from opentelemetry import metrics, trace

from ridethrough.engine.telemetry.metrics import Attributes, meter
from ridethrough.transient import unwrapped

T = TypeVar("T")

_tracer = trace.get_tracer("ridethrough")
_duration = meter.create_histogram(
    "db.client.operation.duration",
    unit="s",
    description="Duration of database client operations.",
    # The conventions' own, and two more for calls that wait out a failover.
    explicit_bucket_boundaries_advisory=[0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1, 5, 10, 30, 60],
)
# Asking for the providers by their public names reads the environment each time, at over 2 µs a call.
_TRACE, _METRICS = vars(trace), vars(metrics._internal)


class Operations:
    def __init__(self, attributes: Attributes) -> None:
        self._attributes = attributes

    def measure(self, name: str, work: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
        if _TRACE.get("_TRACER_PROVIDER", True) is None and _METRICS.get("_METER_PROVIDER", True) is None:
            return work
        return self._measured(name, work)

    def note(self, name: str, attributes: dict[str, Any], error: BaseException | None = None) -> None:
        """Put an event on the current span."""
        trace.get_current_span().add_event(name, attributes | (_describe(error) if error else {}))

    async def _measured(self, name: str, work: Coroutine[Any, Any, T]) -> T:
        attributes = {**self._attributes, "db.operation.name": name}
        target = attributes.get("db.namespace")
        with _tracer.start_as_current_span(
            f"{name} {target}" if target else name,
            kind=trace.SpanKind.CLIENT,
            attributes=attributes,
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            began = time.perf_counter()
            try:
                return await work
            except BaseException as error:
                attributes = attributes | _describe(error)
                span.set_attributes(attributes)
                span.set_status(trace.StatusCode.ERROR)
                raise
            finally:
                _duration.record(time.perf_counter() - began, attributes)


def _describe(error: BaseException) -> dict[str, str]:
    error = unwrapped(error)[-1]
    kind = type(error)
    module = "" if kind.__module__ == "builtins" else f"{kind.__module__}."
    described = {"error.type": module + kind.__qualname__}
    # MySQL's drivers give the server's number first. Another exception's first argument could be anything.
    number = error.args[0] if module.startswith(("pymysql.", "MySQLdb.")) and error.args else None
    code = number if isinstance(number, int) else getattr(error, "sqlstate", getattr(error, "pgcode", None))
    return described | ({"db.response.status_code": str(code)} if code else {})
