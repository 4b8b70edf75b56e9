"""The names that sqlalchemy/private.py relies on. A failure here says which one a release has moved."""

import inspect

import pytest
import sqlalchemy as sa
from apps import SQLALCHEMY
from sqlalchemy.orm.state import InstanceState

from ridethrough.sqlalchemy import private


def require(owner, *names):
    assert [name for name in names if not hasattr(owner, name)] == [], f"missing on {type(owner).__name__}"


def test_the_engine_and_its_pool():
    engine = sa.create_engine("postgresql+psycopg://host/db", connect_args={"port": 1})
    require(engine.pool, "_creator", "_invoke_creator", "_pre_ping")
    require(InstanceState, *private.STATE_FLAGS, "parents", "_pending_mutations")
    assert private.connect_params(engine).items() >= {"host": "host", "port": 1}.items()
    assert private.connect_params(sa.create_engine("postgresql+psycopg://", creator=list)) is None
    names = list(inspect.signature(engine.dialect._deliver_insertmanyvalues_batches).parameters)
    assert (names[1], names[-1]) == ("cursor", "context")


@pytest.mark.parametrize("front_end", SQLALCHEMY)
def test_a_live_connection(app, front_end):
    def look():
        with app.sync_engine.connect() as connection:
            result, fairy = connection.execute(sa.text("SELECT 1")), connection.connection
            require(result.context, "_dbapi_connection", "_is_server_side")
            require(fairy, "_connection_record", "_pool")
            require(fairy._connection_record, "finalize_callback", "get_connection")
            if app.is_async:
                require(fairy.cursor(), "_cursor", "_rows")
            if "asyncpg" in front_end:
                require(fairy.dbapi_connection, "_transaction", "_handle_exception")
                require(fairy.driver_connection, "_top_xact", "_transport", "_drop_local_statement_cache")
                require(
                    fairy.dbapi_connection,
                    "_prepared_statement_cache",
                    "_prepared_statement_name_func",
                    "_default_name_func",
                )

    app.runner.call(look)
