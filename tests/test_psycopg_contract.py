"""What drivers/psycopg/private.py and link.py assume of psycopg. A failure here means that it moved."""

import psycopg
from psycopg.adapt import Transformer

from ridethrough.drivers.psycopg import private


def test_placeholders_are_converted():
    query = private.convert(Transformer(), "SELECT %(a)s, 5 %% 2", {"a": "text"})
    assert (query.query, list(query.params), query.types, len(query.formats)) == (
        b"SELECT $1, 5 % 2",
        [b"text"],
        (0,),
        1,
    )


def test_errors_autocommit_and_verbosity(server):
    with psycopg.connect(server.url) as connection:
        private.set_autocommit(connection, True)
        private.show_error_codes(connection.pgconn, True)
        error = private.error_from(connection.pgconn.exec_(b"SELECT 1/0"), "utf-8")
        assert (
            connection.autocommit
            and isinstance(error, psycopg.errors.DivisionByZero)
            and "22012" in str(error)
        )


def test_every_operation_goes_through_wait_before_it_sends(server):
    with psycopg.connect(server.url) as connection:
        statuses, real = [], connection.wait
        connection.wait = lambda steps: (
            statuses.append(connection.info.transaction_status.name) or real(steps)
        )
        connection.execute("SELECT 1")
        connection.commit()
        with connection.transaction():
            pass
        assert statuses == ["IDLE", "INTRANS", "IDLE", "INTRANS"]
        del connection.wait


def test_a_cursor_can_be_filled_and_deallocation_heard(server):
    with psycopg.connect(server.url, prepare_threshold=0) as connection:
        cursor, heard = psycopg.ClientCursor(connection), []
        query = private.start_cursor(cursor, "SELECT %s", (7,))
        private.fill_cursor(cursor, connection.pgconn.exec_(query.query))
        assert (cursor.fetchall(), private.last_sql(cursor)) == ([(7,)], b"SELECT 7")
        private.on_deallocate_all(connection, lambda: heard.append(True))
        connection.execute("SELECT 1")
        connection.rollback()
        private.forget_prepared(connection)
        assert heard == [True]
