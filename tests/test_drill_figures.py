"""The arithmetic, on histories whose answers are known."""

from ridethrough import CommitUnknown
from ridethrough.drill import figures
from ridethrough.drill.figures import Failure, Outcome, Rto, Span
from ridethrough.drill.shop import Call
from ridethrough.drill.watch import Row, Sighting, State

OLD = [Span(0, 1.5, State.PRIMARY), Span(1.5, 10, State.DOWN)]
NEW = [Span(0, 5, State.STANDBY), Span(5, 10, State.PRIMARY)]


def placed(*times):
    return [Call(number, *time, order_id=number + 1) for number, time in enumerate(times)]


def test_the_stall_runs_from_the_first_call_that_waited_and_is_split_at_the_promotion():
    calls = placed((0, 0.1), (1, 1.1), (2, 5.5), (3, 5.25), (6, 6.1))
    assert figures.rto(calls, [OLD, NEW], 10) == Rto(2, 3.25, 3, 0.25, resumed=True)


def test_failed_calls_are_part_of_the_stall():
    calls = [*placed((1, 1.1)), Call(1, 2, 2.1, error=OSError()), Call(2, 6, 6.5, order_id=9)]
    assert figures.rto(calls, [OLD, NEW], 10) == Rto(2, 4.5, 3, 1.5, resumed=True)


def test_a_pause_in_the_orders_is_no_stall_and_one_with_a_healthy_primary_is_the_clients():
    assert figures.rto(placed((5, 5.1), (9, 9.5)), [OLD, NEW], 10) == Rto(9, 0.5, 0, 0.5, resumed=True)


def test_a_new_primary_that_waits_for_a_standby_is_the_clusters_share():
    new = [Span(0, 5, State.STANDBY), Span(5, 5.1, State.PRIMARY), Span(5.1, 7, State.STALLED)]
    new.append(Span(7, 10, State.PRIMARY))
    assert figures.rto(placed((2, 7.5)), [OLD, new], 10) == Rto(2, 5.5, 5, 0.5, resumed=True)


def test_writes_that_never_resume_count_even_after_a_longer_stall():
    calls = [*placed((0, 7)), Call(1, 8), Call(2, 9, 9.5, error=OSError())]
    assert figures.rto(calls, [OLD], 10) == Rto(0, 7, 7, 0, resumed=False)


def test_an_id_that_another_order_has_taken_is_lost():
    calls = [*placed((0, 1), (1, 2), (2, 3.5), (4, 5)), Call(4, 6)]
    rows = [Row("", number, order_id, 0) for number, order_id in [(0, 1), (3, 2), (3, 4)]]
    fates = [Outcome.PLACED, Outcome.LOST, Outcome.LOST, Outcome.DUPLICATED, Outcome.FAILED]
    assert figures.outcomes(calls, rows) == fates
    assert (figures.duplicates(rows), figures.rpo_seconds(calls[1:3])) == (1, 2.5)
    assert figures.rpo_seconds(placed((1, 1.0001))) > 0


def test_errors_that_differ_in_numbers_are_one():
    calls = [Call(0, 0), *(Call(n, 0, 1, error=OSError(f"after\n{n} s")) for n in (1, 20))]
    assert figures.failures(calls) == [
        Failure("OSError", "after 1 s", 2),
        Failure("No answer", "The call had not ended when the drill did.", 1),
    ]


def test_unknown_commits_are_one_whatever_their_tokens():
    errors = [CommitUnknown(f"Ask db.resolve({token!r}).", token) for token in ("a1-face-1", "b2-4ace-2")]
    calls = [Call(n, 0, 1, error=error) for n, error in enumerate(errors)]
    assert [failure.calls for failure in figures.failures(calls)] == [2]


def test_spans_are_cut_to_the_drill():
    seen = [
        Sighting(1, State.DOWN),
        Sighting(2, State.PRIMARY),
        Sighting(7, State.SILENT),
        Sighting(99, State.DOWN),
    ]
    assert figures.spans(seen, 5, 10) == [Span(0, 2, State.PRIMARY), Span(2, 10, State.SILENT)]
