"""Why a drill failed. Only ridethrough's row is judged: the other clients are there for comparison."""

from collections.abc import Iterator

from ridethrough.drill.answers import count, duration
from ridethrough.drill.report import Expected, Limits, Report


def problems(report: Report, expected: Expected, limits: Limits) -> list[str]:
    return [*_faults_that_never_came(report, expected), *_harm(report, expected, limits)]


def _faults_that_never_came(report: Report, expected: Expected) -> Iterator[str]:
    if expected.takeover and not report.new_primary:
        yield "No failover happened: no other server became the primary."
    if report.ours.replies_lost < expected.replies_lost:
        yield f"Only {report.ours.replies_lost} of {expected.replies_lost} replies to COMMIT were dropped."
    if expected.refusal and not (report.old_primary and report.old_primary.refused):
        yield "The old primary's return was never reported as refused."


def _harm(report: Report, expected: Expected, limits: Limits) -> Iterator[str]:
    ours = report.ours
    if not ours.rto.resumed:
        yield "Writes had not resumed when the drill ended."
    elif limits.max_rto is not None and ours.rto.seconds > limits.max_rto:
        yield f"Writes stopped for {duration(ours.rto.seconds)}, {_over(limits.max_rto)}"
    if ours.failed:
        yield f"{count(ours.failed, 'call')} failed."
    if ours.duplicated:
        yield f"{count(ours.duplicated, 'duplicate')} reached the table."
    if ours.stray:
        yield f"{count(ours.stray, 'order')} went to the old primary after the failover."
    if ours.lost is None or ours.rpo_seconds is None:
        yield "The rows could not be read from any primary, so losses and duplicates are unknown."
        return
    lost = count(ours.lost, "acknowledged write")
    if limits.max_rpo is not None and ours.rpo_seconds > limits.max_rpo:
        yield f"Lost {lost} in {duration(ours.rpo_seconds)}, {_over(limits.max_rpo)}"
    elif expected.lost and ours.lost != expected.lost:
        yield f"Lost {lost}, where the scenario loses {expected.lost}."
    elif ours.lost and not expected.lost and limits.max_rpo is None:
        yield f"Lost {lost}."
    if ours.reported_lost != ours.lost:
        yield f"ridethrough reported {ours.reported_lost} lost, and the rows show {ours.lost}."


def _over(limit: float) -> str:
    return f"over the limit of {duration(limit)}."
