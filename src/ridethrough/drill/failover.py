"""The drill: three checkouts meet the same lost replies and the same failover."""

import threading
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass

from ridethrough.drill.checkouts import CHECKOUTS, TABLE, PlaceOrder
from ridethrough.drill.status import Show, Status
from ridethrough.lab import Cluster, Fault, Node

_EVERY = 0.1
_ORDERS = 200
_KILL_AT, _PROMOTE_AT = 80, 140
_LOSE_REPLY_AT = (20, 40, 60, 170, 190)
_LAST_ORDER_WITHIN = 25.0


@dataclass(frozen=True)
class Tally:
    client: str
    orders: int
    placed: int
    """Calls that returned."""
    failed: int
    """Calls that raised or never ended, whether or not their order was written."""
    duplicated: int
    """Rows beyond the first for one order."""
    lost: int
    """Calls that returned an id which is not their order's."""
    resumed_ms: float | None
    replies_lost: int

    @property
    def is_clean(self) -> bool:
        return not (self.failed or self.duplicated or self.lost)


@dataclass(frozen=True)
class Report:
    server_version: str
    clients: list[Tally]

    @property
    def passed(self) -> bool:
        ours = self.clients[-1]
        return ours.is_clean and ours.replies_lost > 0 and ours.resumed_ms is not None


class _Shop:
    """Each order is placed by a thread of its own, as requests are: a stalled one holds up no other."""

    def __init__(self, name: str, cluster: Cluster, stack: ExitStack) -> None:
        self.name = name
        self.relays = {node: cluster.relay(node) for node in cluster.nodes}
        self.faults: list[Fault] = []
        self.ids: dict[int, int] = {}
        self.failed: list[int] = []
        self.orders = 0
        self._place: PlaceOrder = stack.enter_context(CHECKOUTS[name](cluster.url_via(*self.relays.values())))

    @property
    def waiting(self) -> int:
        return self.orders - len(self.ids) - len(self.failed)

    def order(self, number: int) -> None:
        self.orders += 1
        threading.Thread(target=self._order, args=(number,), daemon=True).start()

    def _order(self, number: int) -> None:
        try:
            self.ids[number] = self._place(self.name, number)
        except Exception:
            self.failed.append(number)

    def __str__(self) -> str:
        return (
            f"{self.name:<12}{len(self.ids):>4} placed{len(self.failed):>4} failed{self.waiting:>4} waiting"
        )

    def tally(self, primary: Node) -> Tally:
        ids = dict(self.ids)
        rows = primary.query(
            "SELECT id, number, extract(epoch FROM written)::float8 FROM orders WHERE client = %s",
            (self.name,),
        )
        assert primary.promoted_at
        # The promotion's time is read a moment late, but no old row is anywhere near that recent.
        since = [written - primary.promoted_at for *_, written in rows if written > primary.promoted_at - 1]
        return Tally(
            client=self.name,
            orders=self.orders,
            placed=len(ids),
            failed=self.orders - len(ids),
            duplicated=sum(copies - 1 for copies in Counter(number for _, number, _ in rows).values()),
            lost=len(set(ids.items()) - {(number, order_id) for order_id, number, _ in rows}),
            resumed_ms=round(max(0, min(since)) * 1000, 1) if since else None,
            replies_lost=sum(fault.times_fired for fault in self.faults),
        )


def run_drill(show: Show) -> Report:
    show(Status("Starting a PostgreSQL primary and a synchronous standby."))
    with Cluster() as cluster, ExitStack() as stack:
        cluster.primary.query(TABLE)
        shops = [_Shop(name, cluster, stack) for name in CHECKOUTS]
        show(Status(f"Three checkouts each place an order every {_EVERY * 1000:.0f} ms."))
        began = time.monotonic()
        for number in range(_ORDERS):
            time.sleep(max(0, began + number * _EVERY - time.monotonic()))
            if happened := _disturb(number, cluster, shops):
                show(Status(f"{number * _EVERY:4.0f} s  {happened}"))
            for shop in shops:
                shop.order(number)
            show(Status(done=number / _ORDERS, counters=list(map(str, shops))))
        ends = time.monotonic() + _LAST_ORDER_WITHIN
        while any(shop.waiting for shop in shops) and time.monotonic() < ends:
            show(Status(done=1.0, counters=list(map(str, shops))))
            time.sleep(_EVERY)
        version = cluster.primary.value("SHOW server_version").split()[0]
        return Report(version, [shop.tally(cluster.primary) for shop in shops])


def _disturb(number: int, cluster: Cluster, shops: list[_Shop]) -> str | None:
    if number == _KILL_AT:
        cluster.primary.kill()
        return "The primary is killed."
    if number == _PROMOTE_AT:
        cluster.promote()
        return "The standby is promoted."
    if number in _LOSE_REPLY_AT:
        for shop in shops:
            shop.faults.append(shop.relays[cluster.primary].drop_reply_to("COMMIT"))
        return "Each checkout loses the reply to its next COMMIT."
    return None
