"""Connecting through a driver that chooses the host itself."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ridethrough.dialects.plain import PlainDialect
from ridethrough.drivers.base import Driver
from ridethrough.drivers.dbapi.link import DbapiLink
from ridethrough.drivers.dbapi.workers import Abandoned, Aside, InPlace
from ridethrough.engine.ports import Dial, Endpoint, Wanted
from ridethrough.runtime.base import SocketRuntime
from ridethrough.transient import Transient, diagnose

MakeLink = Callable[[Any, InPlace], DbapiLink]


@dataclass(frozen=True)
class OnePlace:
    """An address with one endpoint, which is never looked up."""

    shown: str
    host: str
    port: int = 0
    wanted = Wanted.PRIMARY

    @property
    def hosts(self) -> list[Endpoint]:
        return [Endpoint(self.host, self.port, "")]

    def url(self) -> str:
        return self.shown

    def __str__(self) -> str:
        return self.shown


def open_driver(dialect: PlainDialect, connect: Callable[[str], Any], url: str) -> Driver:
    scheme = url.partition(":")[0]  # nothing else of an unknown kind of address is sure to be no secret

    def make_link(connection: Any, worker: InPlace) -> DbapiLink:
        return DbapiLink(connection, dialect, worker)

    address = OnePlace(f"{scheme}://...", scheme)
    return Driver(address, dialect, (dialect, url), partial(dialler, partial(connect, url), make_link))


def dialler(
    connect: Callable[[], Any], make_link: MakeLink, runtime: SocketRuntime, is_local: bool = False
) -> Dial:
    async def dial(endpoint: Endpoint, give_up: Callable[[], bool]) -> DbapiLink:
        worker = InPlace() if is_local and not runtime.is_async else Aside(runtime)
        made: list[Any] = []
        try:
            await worker.run(lambda: made.append(connect()), give_up)
        except BaseException as error:
            worker.finish(lambda: made and made[0].close())
            if isinstance(error, Abandoned):
                diagnose(
                    timed_out := TimeoutError("the login was not answered in time"), Transient.NOT_APPLIED
                )
                raise timed_out from None
            raise
        return make_link(made[0], worker)

    return dial
