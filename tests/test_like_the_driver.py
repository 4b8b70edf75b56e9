"""Our own path to libpq, held to what plain psycopg does with the same statement."""

import asyncio
import dataclasses
import threading
from decimal import Decimal

import psycopg
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from psycopg import rows
from psycopg.adapt import Dumper, Loader
from psycopg.types.json import Jsonb
from support import Awaited, backends, with_loop

import ridethrough
from ridethrough.lab import wait_until


@dataclasses.dataclass
class Money:
    cents: int


class MoneyDumper(Dumper):
    oid = psycopg.postgres.types["money"].oid

    def dump(self, money):
        return str(Decimal(money.cents) / 100).encode()


class MoneyLoader(Loader):
    def load(self, data):
        return Money(int(bytes(data).translate(None, b"$,.")))


scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.decimals(),
    st.text(),
    st.binary(),
    st.uuids(),
    st.dates(),
    st.times(),
    st.datetimes(timezones=st.none() | st.timezones()),
    st.timedeltas(),
    st.builds(Money, st.integers(-(10**9), 10**9)),
    st.builds(Jsonb, st.dictionaries(st.text(), st.integers() | st.text(), max_size=3)),
    st.builds(object),
)
values = scalars | st.lists(scalars, max_size=3)
STATEMENTS = [
    "SELECT %s AS a, %s AS b",
    "SELECT %b AS a, %t AS b",
    "SELECT pg_typeof(%s)::text AS a, %s::text AS b FROM generate_series(1, 2)",
    "SELECT 1 / %s::int AS a, %s AS b",
    "SELECT say(%s::text) AS a, %s::text AS b WHERE 5 %% 2 = 1",
    "SELECT %s AS a",
    "INSERT INTO orders (id, item) VALUES (%s, %s) ON CONFLICT (id) DO UPDATE SET item = 'x' RETURNING id",
]
FACTORIES = [rows.tuple_row, rows.dict_row, rows.namedtuple_row, rows.scalar_row]


def outcome(call, notices):
    notices.clear()
    try:
        result = repr(call())  # NaN is not equal to itself
    except (psycopg.Error, TypeError, ValueError, ArithmeticError) as error:
        result = type(error), getattr(error, "sqlstate", None), str(error)
    return result, list(notices)


@pytest.mark.parametrize("kind", [ridethrough.Database, ridethrough.AsyncDatabase])
def test_values_rows_notices_and_errors(direct, kind):
    direct.query(
        "CREATE FUNCTION say(what text) RETURNS int LANGUAGE plpgsql AS "
        "'BEGIN RAISE NOTICE ''%'', what; RETURN 1; END'"
    )
    notices = []

    def set_up(connection):
        connection.adapters.register_dumper(Money, MoneyDumper)
        connection.adapters.register_loader("money", MoneyLoader)
        connection.add_notice_handler(lambda notice: notices.append(notice.message_primary))

    db = kind(direct.url, on_connect=set_up, policy=ridethrough.NO_RETRY)
    db = db if kind is ridethrough.Database else Awaited(db)

    @settings(max_examples=400, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from(STATEMENTS), st.tuples(values, values), st.sampled_from(FACTORIES), st.booleans())
    def compare(sql, params, factory, alone):
        def ours(target):
            return target.fetch_all(sql, params, row_factory=factory)

        theirs = outcome(lambda: plain.cursor(row_factory=factory).execute(sql, params).fetchall(), notices)
        assert outcome(lambda: ours(db) if alone else db.run(ours), notices) == theirs

    with psycopg.connect(direct.url, autocommit=True) as plain:
        set_up(plain)
        with_loop(lambda: (compare(), db.close()))


def test_a_cancellation_reaches_the_server_and_the_caller_as_the_drivers_does(direct):
    def sleeping():
        return backends(direct, "wait_event = 'PgSleep'")

    def cancel_on_the_server():
        direct.query("SELECT pg_cancel_backend(%s)", wait_until(sleeping))

    async def cancel_the_task(execute):
        task = asyncio.ensure_future(execute("SELECT pg_sleep(60)"))
        await asyncio.to_thread(wait_until, sleeping)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await asyncio.to_thread(wait_until, lambda: not sleeping())
        await execute("SELECT 1")

    async def main():
        async with (
            await psycopg.AsyncConnection.connect(direct.url, autocommit=True) as plain,
            ridethrough.AsyncDatabase(direct.url) as db,
        ):
            for target in (plain, db):
                await cancel_the_task(target.execute)
                threading.Thread(target=cancel_on_the_server).start()
                with pytest.raises(psycopg.errors.QueryCanceled):
                    await target.execute("SELECT pg_sleep(60)")

    asyncio.run(main())
