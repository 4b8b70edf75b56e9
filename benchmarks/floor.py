"""The most that any client of the ledger could reach: its SQL alone, with none of ridethrough's code."""

import itertools
import os
import select
import time

import psycopg
import sqlalchemy as sa
from frameworks import add_one
from sqlalchemy import orm
from support import places, race, repeat, report_if_wanted

from ridethrough import Database

LABEL = b"SET LOCAL application_name = 'rt:0123456789abcdef'"
INSERT = "INSERT INTO orders (item) VALUES (%s)"


def receipts(url):
    with Database(url) as db:
        ledger, timeline = db.fetch_one("SELECT ledger, timeline FROM ridethrough.hello()")
    slots = ((int(time.time() * 1000 + 5).to_bytes(6) + os.urandom(10)).hex() for _ in itertools.count())
    return (
        (slot.encode(), ledger.encode(), b"%d" % timeline, b"%d" % count)
        for slot in slots
        for count in range(1, 501)
    )


def on_libpq(url):
    """It adapts no values and loads no rows."""

    def round_trip():
        link.pipeline_sync()
        while True:
            while link.is_busy():
                poller.poll()
                link.consume_input()
            if result := link.get_result():
                assert not result.error_message, result.error_message
                if result.status == psycopg.pq.ExecStatus.PIPELINE_SYNC:
                    return

    def marked():
        link.send_query_params(b"BEGIN", None)
        link.send_query_params(LABEL, None)
        link.send_query_prepared(b"insert", [b"tea"])
        round_trip()
        link.send_query_prepared(b"mark", next(each))
        link.send_query_params(b"COMMIT", None)
        round_trip()

    link, poller, each = psycopg.pq.PGconn.connect(url.encode()), select.poll(), receipts(url)
    poller.register(link.socket, select.POLLIN)
    link.prepare(b"insert", (INSERT % "$1").encode())
    link.prepare(b"mark", b"SELECT ridethrough.mark($1, $2, $3, $4)")
    link.enter_pipeline_mode()
    with psycopg.connect(url) as bare:
        return race(
            {
                "marked": repeat(marked),
                "bare": repeat(lambda: (bare.execute(INSERT, ("tea",)), bare.commit())),
            }
        )


def in_sqlalchemy(url):
    """On psycopg2, which has no round trip to save."""

    def contender(engine):
        def call():
            with sessions() as session:
                add_one(session)
                session.commit()

        sessions = orm.sessionmaker(engine)
        return repeat(call)

    def execute_marked(cursor, sql, params, context):
        mark = b"; SELECT ridethrough.mark('%s', '%s', %s, %s); " % next(each)
        cursor.execute((LABEL + mark).decode() + sql, params)

    marked, plain = (sa.create_engine(url.replace("://", "+psycopg2://")) for _ in range(2))
    marked.connect().close()
    marked.dialect.do_execute, each = execute_marked, receipts(url)
    return race({"marked": contender(marked), "unprotected": contender(plain)})


if __name__ == "__main__":
    for _, place, url in places(["PostgreSQL"]):
        report_if_wanted(f"{place}, floor, libpq", lambda url=url: on_libpq(url))
        report_if_wanted(f"{place}, floor, SQLAlchemy on psycopg2", lambda url=url: in_sqlalchemy(url))
