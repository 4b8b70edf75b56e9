"""The questions that every drill answers, in the words that the terminal and the page share."""

from typing import Literal, NamedTuple

from ridethrough.drill.report import Report
from ridethrough.drill.watch import State

_DEEDS = {
    State.DOWN: "went down",
    State.SILENT: "stopped answering",
    State.FORMER: "was writable beside the new primary",
    State.STANDBY: "became a standby",
    State.PRIMARY: "became the primary again",
}


class Answer(NamedTuple):
    question: str
    figure: str
    detail: str
    tone: Literal["plain", "good", "bad"]


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if 0 < seconds < 0.9995 else f"{round(seconds, 2):,g} s"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def headline(report: Report) -> str:
    ours = report.ours
    if report.problems:
        return report.problems[0]
    if ours.lost:
        return f"Lost {count(ours.lost, 'acknowledged order')}, which this drill allows, and reported it."
    trials = ["a failover"] if report.new_primary else []
    if ours.replies_lost:
        trials.append(f"{ours.replies_lost} lost replies to COMMIT")
    return f"ridethrough placed all {ours.orders} orders exactly once, through {' and '.join(trials)}."


def answers(report: Report) -> list[Answer]:
    ours, rto = report.ours, report.ours.rto
    shares = f"cluster {duration(rto.cluster_seconds)}, client {duration(rto.client_seconds)}"
    lost = f"over {duration(ours.rpo_seconds)}" if ours.rpo_seconds else f"of {ours.placed:,} acknowledged"
    return [
        Answer(
            "Writes stopped (RTO)",
            duration(rto.seconds),
            shares if rto.resumed else "and had not resumed",
            "plain" if rto.resumed else "bad",
        ),
        _counted("Writes lost (RPO)", ours.lost, lost),
        _counted("Calls failed", ours.failed, f"of {ours.orders:,} made"),
        _counted("Written twice", ours.duplicated, "counted from the rows"),
    ]


def old_primary(report: Report) -> str:
    if not (old := report.old_primary):
        return "No other server took its place."
    if not old.host:
        return "It could not be watched, because its address now leads to the new primary."
    *deeds, last = [_DEEDS[state] for state in old.states if state in _DEEDS] or ["was not seen to change"]
    sentences = [f"{old.host} {', '.join([*deeds, f'then {last}']) if deeds else last}."]
    if old.refused:
        sentences.append("ridethrough refused it.")
    if State.FORMER in old.states:
        strays = [f"{count(row.stray, 'order')} from {row.client}" for row in report.clients if row.stray]
        sentences.append(f"It took {' and '.join(strays) or 'no new order'}.")
    return " ".join(sentences)


def _counted(question: str, number: int | None, detail: str) -> Answer:
    if number is None:
        return Answer(question, "unknown", "the rows could not be read", "bad")
    return Answer(question, f"{number:,}", detail, "bad" if number else "good")
