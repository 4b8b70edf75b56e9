"""Django's hooks, each passed on to a `Guest`."""

import weakref
from collections.abc import Callable, Coroutine
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db.backends import utils
from django.db.backends.base.base import NO_DB_ALIAS
from django.db.backends.postgresql import base, client, psycopg_any

from ridethrough.dialects.postgresql.text import read_text
from ridethrough.django import orm
from ridethrough.django.connector import Connector, connector_for
from ridethrough.django.settings import check_databases, read_settings
from ridethrough.engine.guests.guest import Guest
from ridethrough.engine.guests.lease import is_fit
from ridethrough.engine.guests.unit import drive_step

if not psycopg_any.is_psycopg3:
    raise ImproperlyConfigured("ridethrough needs psycopg 3: pip install 'ridethrough[django]'")

checks.register(check_databases)
orm.install()

# What `connect()` resets, and a replacement in mid-block must keep.
_BLOCK_STATE = (
    "in_atomic_block",
    "savepoint_ids",
    "atomic_blocks",
    "needs_rollback",
    "run_on_commit",
    "run_commit_hooks_on_set_autocommit_on",
    "autocommit",
)


def _step(step: Coroutine[Any, Any, None]) -> None:
    drive_step(step, base.Database.OperationalError)


class _Work:
    def __init__(self, wrapper: Any, sql: Any, params: Any, run: Callable[[], Any], is_plain: bool) -> None:
        self.sql, self.params = sql, params
        if isinstance(sql, str):
            self.template = sql.encode(errors="replace")
        else:
            self.template = sql if isinstance(sql, bytes) else sql.as_bytes(wrapper.cursor)
        self.text = read_text(self.template)
        self._name = getattr(wrapper.cursor, "name", None)
        self.is_plain = is_plain and not self._name
        self._wrapper, self._run = wrapper, run

    def cursor(self) -> Any:
        wrapper = self._wrapper
        if wrapper.generation != wrapper.db.generation and not wrapper.cursor.closed:
            wrapper.cursor, wrapper.generation = wrapper.db.create_cursor(self._name), wrapper.db.generation
        return wrapper.cursor

    def run(self) -> None:
        self.cursor()
        self._run()

    def note_filled(self) -> None:
        pass


class _Guarded(utils.CursorWrapper):  # type: ignore[misc]
    """Below Django's logging and its execute wrappers, which so see none of our statements."""

    def __init__(self, cursor: Any, db: Any) -> None:
        super().__init__(cursor, db)
        self.generation = db.generation
        self._connection_number = db.connection_number

    def _through_guest(self, sql: Any, params: Any, run: Callable[[], Any], is_plain: bool) -> Any:
        db = self.db
        if not db.is_guarded or self._connection_number != db.connection_number:
            return run()
        db.validate_no_broken_transaction()
        orm.warn_if_apps_are_loading(self)
        with db.wrap_database_errors:
            _step(db.guest.execute(_Work(self, sql, params, run, is_plain)))
        return self.cursor

    def _execute(self, sql: Any, params: Any, *ignored: Any) -> Any:
        if not self.db.is_guarded or self._connection_number != self.db.connection_number:
            return super()._execute(sql, params)
        return self._through_guest(sql, params, lambda: self.cursor.execute(sql, params), True)

    def _executemany(self, sql: Any, param_list: Any, *ignored: Any) -> None:
        if not self.db.is_guarded or self._connection_number != self.db.connection_number:
            super()._executemany(sql, param_list)
            return
        rows = list(param_list)  # a rerun needs them again
        self._through_guest(sql, rows, lambda: self.cursor.executemany(sql, rows), False)

    def callproc(self, procname: Any, params: Any = None, kparams: Any = None) -> Any:
        if kparams is not None or not self.db.is_guarded:
            return super().callproc(procname, params, kparams)
        self._through_guest(
            f"SELECT {procname}()", None, lambda: self.cursor.callproc(procname, params), False
        )
        return params


class _DebugGuarded(base.CursorDebugWrapper, _Guarded):  # type: ignore[misc]
    pass


class _Client(client.DatabaseClient):  # type: ignore[misc]
    @classmethod
    def settings_to_cmd_args_env(cls, settings_dict: Any, parameters: Any) -> Any:
        args, env = super().settings_to_cmd_args_env(settings_dict, parameters)
        if "," in str(settings_dict.get("HOST")):
            wanted = settings_dict["OPTIONS"].get("target_session_attrs", "read-write")
            env = (env or {}) | {"PGTARGETSESSIONATTRS": wanted}
        return args, env


class Protected(base.DatabaseWrapper):  # type: ignore[misc]
    client_class = _Client
    connection: Any
    run_on_commit: list[Any]

    def __init__(self, settings_dict: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(settings_dict, *args, **kwargs)
        self.ridethrough = read_settings(settings_dict)
        if self.ridethrough.rerun_requests:
            settings_dict["ATOMIC_REQUESTS"] = True  # Django REST framework reads this, too
        self._guest: Guest | None = None
        self.is_guarded = False
        self.rollback_requested = False
        self.connection_number = 0
        """Rises when Django makes a connection, and not when we replace one."""
        self.generation = 0
        self._replacing = False

    def connector(self, params: Any = None) -> Connector:
        # The maintenance database, where test databases are made and dropped, gets no ledger.
        settings = replace(self.ridethrough, ledger=False) if self.alias == NO_DB_ALIAS else self.ridethrough
        return connector_for(self.alias, params or self.get_connection_params(), settings)

    @property
    def guest(self) -> Guest:
        assert self._guest
        return self._guest

    @property
    def pool(self) -> Any:
        pool = super().pool
        if pool and "getconn" not in vars(pool):
            self.connector().serve(pool)
        return pool

    def connect(self) -> None:
        self.is_guarded = False  # what `connection_created` handlers run, they run again on a replacement
        if not self._replacing:
            self.connection_number += 1
            self._guest = None
        self.generation += 1
        super().connect()
        self.is_guarded = self._guest is not None and self.alias != NO_DB_ALIAS

    def get_new_connection(self, conn_params: Any) -> Any:
        connector = self.connector(conn_params)
        lines = []

        def connect(**params: Any) -> Any:
            lines.append(line := connector.connect())
            return line.link.connection  # type: ignore[attr-defined]

        self.Database = SimpleNamespace(connect=connect)
        try:
            connection = super().get_new_connection(conn_params)
        finally:
            del self.Database
        if self.connection is None or self._guest is None:  # not a second connection that a caller makes
            reconnect = weakref.WeakMethod(self._replace_connection)
            self._guest = self._guest or Guest(connector.client, connector.policy, lambda: reconnect()())  # type: ignore[misc]
            self._guest.arrive(lines[0] if lines else connection.ridethrough_line)
        return connection

    def _replace_connection(self) -> None:
        kept = {name: getattr(self, name) for name in _BLOCK_STATE}
        dead = self.connection
        self._return_to_pool()
        self.connection, self.run_commit_hooks_on_set_autocommit_on, self._replacing = None, False, True
        try:
            self.connect()
            super()._set_autocommit(kept["autocommit"])
        except BaseException:
            self.guest.lease.discard()
            self.connection, self.is_guarded = self.connection or dead, True
            raise
        finally:
            self._replacing = False
            self.__dict__.update(kept)

    def _return_to_pool(self) -> None:
        if pool := getattr(self.connection, "_pool", None):
            pool.putconn(self.connection)

    @property
    def _is_dead(self) -> bool:
        """We have closed the connection, and the next statement replaces it."""
        return self.is_guarded and self.connection is not None and self.guest.lease.line is None

    def create_cursor(self, name: str | None = None) -> Any:
        if self._is_dead:
            _step(self.guest.prepare())
        return super().create_cursor(name)

    def make_cursor(self, cursor: Any) -> Any:
        return _Guarded(cursor, self)

    def make_debug_cursor(self, cursor: Any) -> Any:
        return _DebugGuarded(cursor, self)

    def _set_autocommit(self, autocommit: bool) -> None:
        if not self._is_dead:
            super()._set_autocommit(autocommit)

    def _commit(self) -> None:
        if not self.is_guarded:
            super()._commit()
            return
        transaction = self.guest.transaction
        try:
            with utils.debug_transaction(self, "COMMIT"), self.wrap_database_errors:
                if transaction and transaction.doom and not transaction.has_work:
                    # Its only statement failed, and the program caught that. Django code counts on silence.
                    self.run_on_commit = []
                    _step(self.guest.roll_back(self.connection.rollback))
                    return
                _step(self.guest.commit(self.connection.commit))
        except BaseException:
            self.run_on_commit = []  # Django clears them only after its own errors
            raise

    def _rollback(self) -> None:
        if not self.is_guarded:
            super()._rollback()
            return
        with utils.debug_transaction(self, "ROLLBACK"), self.wrap_database_errors:
            _step(self.guest.roll_back(self.connection.rollback))

    def set_rollback(self, rollback: bool) -> None:
        super().set_rollback(rollback)
        self.rollback_requested = rollback

    def _close(self) -> None:
        was_dead = self._is_dead
        if self._guest:
            self._guest.leave()
        self.is_guarded = False
        if not (was_dead and self.pool and not getattr(self.connection, "_pool", None)):
            super()._close()

    def is_usable(self) -> bool:
        """With no round trip. A connection that dies unnoticed is replaced at its first statement."""
        if not self.is_guarded:
            return bool(super().is_usable())
        line = self.guest.lease.line
        return is_fit(self.guest.client, line) and not (
            self.guest.transaction and self.guest.transaction.doom
        )

    def close_if_unusable_or_obsolete(self) -> None:
        if self.is_guarded:
            self.guest.forget_state()  # a request has begun or ended
        super().close_if_unusable_or_obsolete()
