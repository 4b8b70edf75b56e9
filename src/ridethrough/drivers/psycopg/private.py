"""Every use of a name that psycopg does not promise to keep. tests/test_psycopg_contract.py checks each."""

import ctypes
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, cast

from psycopg import _copy_base, adapt, errors, pq
from psycopg._queries import PostgresQuery
from psycopg.abc import Transformer
from psycopg.pq.abc import PGconn, PGresult

_VERBOSE, _DEFAULT = 2, 1


def convert(transformer: Transformer, sql: Any, params: Any) -> PostgresQuery:
    """`%s` placeholders and Python values, as the server wants them."""
    query = PostgresQuery(transformer)
    query.convert(sql, params)
    return query


format_copy_row = _copy_base.format_row_text


def error_from(result: PGresult, encoding: str) -> errors.Error:
    return errors.error_from_result(result, encoding)


def set_autocommit(connection: Any, value: bool) -> None:
    """The public setter refuses inside a transaction, and must be awaited on an async connection."""
    connection._autocommit = value


def forget_prepared(connection: Any) -> None:
    """We have sent DEALLOCATE ALL."""
    connection._prepared._names.clear()


def on_deallocate_all(connection: Any, callback: Callable[[], None]) -> None:
    """psycopg sends DEALLOCATE ALL after a rollback or a DROP, if it has prepared anything."""
    manager = weakref.ref(connection._prepared)

    def clear() -> bool:
        prepared: Any = manager()
        if sends := bool(type(prepared).clear(prepared)):
            callback()
        return sends

    connection._prepared.clear = clear


def start_cursor(cursor: Any, sql: Any, params: Any) -> PostgresQuery:
    """What `cursor.execute` does before it sends."""
    cursor._reset()
    cursor._last_query = None
    cursor._tx = adapt.Transformer(cursor)
    cursor._query = query = cursor._convert_query(sql, params)
    return cast(PostgresQuery, query)


def fill_cursor(cursor: Any, result: PGresult) -> None:
    """What it does afterwards."""
    cursor._set_results([result])


def last_sql(cursor: Any) -> bytes:
    return bytes(cursor._query.query)


def show_error_codes(pgconn: PGconn, show: bool) -> None:
    """A failed connect has no SQLSTATE except in libpq's verbose text, and psycopg has no call for that."""
    _set_verbosity()(pgconn.pgconn_ptr, _VERBOSE if show else _DEFAULT)


@cache
def _set_verbosity() -> Callable[[int | None, int], int]:
    # It must be the libpq that psycopg loaded, which a look-up through its own module finds.
    if pq.__impl__ == "python":
        from psycopg.pq._pq_ctypes import libname as library  # type: ignore[attr-defined]
    else:
        library = __import__(f"psycopg_{pq.__impl__}.pq", fromlist=["pq"]).__file__
    function = ctypes.CDLL(library).PQsetErrorVerbosity
    function.argtypes = [ctypes.c_void_p, ctypes.c_int]
    return function
