"""Asking all of a URL's hosts side by side. None of them can hold the doctor up for long."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, cast

from ridethrough.coroutines import drive
from ridethrough.dialects.base import Dialect
from ridethrough.doctor.examiner import Examiner
from ridethrough.doctor.facts import Cluster, Host, Lag, Standby, Unseen
from ridethrough.doctor.mysql import MySQL
from ridethrough.doctor.postgresql import PostgreSQL
from ridethrough.drivers.base import NativeLink
from ridethrough.drivers.registry import open_driver
from ridethrough.engine.line import Line
from ridethrough.engine.ports import Dial, Endpoint, Wanted
from ridethrough.errors import UsageError
from ridethrough.runtime.threads import THREADS, run_aside
from ridethrough.transient import classify

T = TypeVar("T")

_EXAMINERS: dict[str, type[Examiner]] = {"postgresql": PostgreSQL, "mysql": MySQL}

_CATCH_UP = 0.25
"""How long a standby that is behind is given, to show that it is only just behind."""


def survey(url: str, seconds: float) -> Cluster:
    """`seconds` is how long a host may take to log the doctor in, and again to answer its questions."""
    driver = open_driver(url)
    address, dialect, dial = driver.address, driver.dialect, driver.dialler(THREADS)
    if (examiner := _EXAMINERS.get(dialect.SYSTEM)) is None:
        raise UsageError(f"The doctor knows PostgreSQL, MySQL and MariaDB, and not {dialect.SYSTEM}.")
    visits = _arrive(address.hosts, partial(_Visit, dial, dialect, examiner), seconds)
    try:
        hosts = [visit.host for visit in visits]
        wants_primary = address.wanted is Wanted.PRIMARY
        cluster = Cluster(address.url(), hosts, wants_primary, dialect.LEDGER_FORMAT, examiner.REMEDIES)
        # The primary goes first, so that a standby which has kept up is never seen behind it.
        first = [visit for visit in visits if visit.host is cluster.primary]
        _run([(visit, visit.examine_primary) for visit in first], seconds)
        position = first[0].position if first else None
        rest = [visit for visit in visits if visit.host.server and visit not in first]
        _run([(visit, partial(visit.examine, position)) for visit in rest], seconds + _CATCH_UP)
        return cluster
    finally:
        for visit in visits:
            visit.leave()


class _Visit:
    """One connection. Its work runs on a thread, on a copy of `host` that counts only if it is in time."""

    def __init__(
        self, dial: Dial, dialect: Dialect, examiner: type[Examiner], endpoint: Endpoint, host: Host
    ) -> None:
        self.endpoint = endpoint
        self.host = host
        self.position: Any = None
        self.work: Future[Host] | None = None
        self._dial, self._dialect, self._examiner_type = dial, dialect, examiner
        self._line: Line | None = None
        self._has_left = False

    def arrive(self, host: Host) -> None:
        try:
            line = drive(self._log_in())
        except Exception as error:
            host.error, host.refuses_login = _words(error), not classify(error)
        else:
            host.server, host.via = line.server, "pooler" if line.backend is None else None
            self._examiner = self._examiner_type(cast(NativeLink, line.link).unguarded_connection())

    def examine_primary(self, host: Host) -> None:
        self.examine(None, host)
        host.synchrony = self._try(host, "its synchronous settings", self._examiner.synchrony)
        host.ledger = self._try(host, "the ledger", self._examiner.ledger)
        host.omission = self._try(host, "whether it logs this database", self._examiner.omission)
        self.position = self._try(host, "the end of its log", self._examiner.position)

    def examine(self, position: Any, host: Host) -> None:
        if host.role == "standby":
            host.standby = self._try(host, "how far behind it is", lambda: self._measure(position))
        if host.role != "read-only":
            barrier = partial(self._examiner.write_barrier, position)
            host.write_barrier = self._try(host, "whether this account could write", barrier)
        host.basics = self._try(host, "its connection limits", self._examiner.basics)
        host.followers = self._try(host, "the standbys that it feeds", self._examiner.followers)
        if host.basics and host.basics.port not in (None, self.endpoint.port):
            host.via = host.via or "proxy"

    def leave(self) -> None:
        self._has_left = True
        if self.work and not self.work.done() and self._line:
            self._line.cut("it did not answer")
        if self.work:
            self.work.add_done_callback(lambda _: self._line.link.close() if self._line else None)

    async def _log_in(self) -> Line:
        link = await self._dial(self.endpoint, lambda: self._has_left)
        self._line = line = Line(link, self.endpoint, THREADS.now, lambda _: None)
        await line.greet(self._dialect)
        return line

    def _measure(self, position: Any) -> Standby:
        """After a quiet hour, a standby that lacks the newest write for an instant looks an hour behind."""
        began = THREADS.now()
        first = later = self._examiner.standby(position)
        while _lacks_something(later) and THREADS.now() < began + _CATCH_UP:
            time.sleep(0.025)
            later = self._examiner.standby(position)

        def bounded(before: Lag, after: Lag) -> Lag:
            caught_up = before.is_behind and after.is_known and not after.is_behind
            return before._replace(seconds=THREADS.now() - began) if caught_up else after

        return replace(
            later,
            unreceived=bounded(first.unreceived, later.unreceived),
            unapplied=bounded(first.unapplied, later.unapplied),
        )

    def _try(self, host: Host, what: str, read: Callable[[], T]) -> T | None:
        try:
            return read()
        except Exception as error:
            host.unseen.append(Unseen(what, f"Mend what the server reports: {_words(error)}"))
            return None
        finally:
            host.unseen[:] = dict.fromkeys([*host.unseen, *self._examiner.unseen])


def _lacks_something(standby: Standby) -> bool:
    # A commit can be counted as applied an instant before its rows show.
    return standby.unreceived.is_behind or standby.unapplied.is_behind or standby.omission is not None


def _arrive(
    hosts: list[Endpoint], new_visit: Callable[[Endpoint, Host], _Visit], seconds: float
) -> list[_Visit]:
    look_ups = [run_aside(partial(_addresses, host)) for host in hosts]
    wait(look_ups, seconds)
    groups, reachable = [], []
    for host, look_up in zip(hosts, look_ups, strict=True):
        if failure := look_up.exception() if look_up.done() else f"no answer in {seconds:g} s":
            groups.append([new_visit(host, Host(str(host), error=f"its name was not found: {failure}"))])
            continue
        ends = look_up.result()
        names = [f"{host} ({end.address})" if len(ends) > 1 else str(host) for end in ends]
        groups.append(
            [new_visit(end, Host(name, host.address is None)) for end, name in zip(ends, names, strict=True)]
        )
        reachable += groups[-1]
    _run([(visit, visit.arrive) for visit in reachable], seconds)
    return [visit for group in groups for visit in _of_families_in_use(group)]


def _addresses(host: Endpoint) -> list[Endpoint]:
    if host.address is not None:
        return [host]
    return [host._replace(address=address) for address in drive(THREADS.resolve(host.host, host.port))]


def _of_families_in_use(visits: list[_Visit]) -> list[_Visit]:
    """A name may have an IPv6 address on which its server does not listen. That is no host down."""
    families = {":" in str(visit.endpoint.address) for visit in visits if visit.host.server}
    unused = [visit for visit in visits if families and (":" in str(visit.endpoint.address)) not in families]
    for visit in unused:
        visit.leave()
    return [visit for visit in visits if visit not in unused]


def _run(jobs: Sequence[tuple[_Visit, Callable[[Host], None]]], seconds: float) -> None:
    def on_a_copy(job: Callable[[Host], None], host: Host) -> Host:
        job(host := replace(host, unseen=list(host.unseen)))
        return host

    works = [run_aside(partial(on_a_copy, job, visit.host)) for visit, job in jobs]
    for (visit, _), work in zip(jobs, works, strict=True):
        visit.work = work
    done, _ = wait(works, seconds)
    for (visit, _), work in zip(jobs, works, strict=True):
        if work in done:
            vars(visit.host).update(vars(work.result()))
        elif visit.host.server:
            remedy = "See whether it is overloaded or frozen, or give it longer with --wait."
            visit.host.unseen.append(Unseen("more than its role, since it stopped answering", remedy))
        else:
            visit.host.error = f"no answer in {seconds:g} s"


def _words(error: BaseException) -> str:
    return " ".join(str(error).split())
