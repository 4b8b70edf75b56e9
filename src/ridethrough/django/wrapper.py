"""Django's hooks, each passed on to a `Guest`."""

import weakref
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any

from django.core import checks
from django.db.backends import utils
from django.db.backends.base.base import NO_DB_ALIAS, BaseDatabaseWrapper

from ridethrough.dialects.key_tables import OUR_TABLES
from ridethrough.django import orm
from ridethrough.django.connector import Connector
from ridethrough.django.settings import check_databases, read_settings
from ridethrough.engine.guests.guest import Guest
from ridethrough.engine.guests.lease import is_fit
from ridethrough.engine.guests.unit import drive_step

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


class _Work:
    def __init__(self, wrapper: Any, sql: Any, params: Any, run: Callable[[], Any], is_plain: bool) -> None:
        self.sql, self.params = sql, params
        if isinstance(sql, str):
            self.template = sql.encode(errors="replace")
        else:
            self.template = sql if isinstance(sql, bytes) else sql.as_bytes(wrapper.cursor)
        self.text = wrapper.db.guest.client.dialect.read_text(self.template)
        self._name = getattr(wrapper.cursor, "name", None)
        self.is_plain = is_plain and not self._name
        self._wrapper, self._run = wrapper, run

    def cursor(self) -> Any:
        wrapper = self._wrapper
        if wrapper.generation != wrapper.db.generation and not getattr(wrapper.cursor, "closed", False):
            wrapper.cursor, wrapper.generation = wrapper.db.create_cursor(self._name), wrapper.db.generation
        return wrapper.cursor

    def run(self) -> None:
        self.cursor()
        self._run()

    def note_filled(self) -> None:
        pass


class Guarded(utils.CursorWrapper):  # type: ignore[misc]
    """Below Django's logging and its execute wrappers, which so see none of our statements."""

    def __init__(self, cursor: Any, db: Any) -> None:
        super().__init__(cursor, db)
        self.generation = db.generation
        self._connection_number = db.connection_number

    @property
    def _is_guarded(self) -> bool:
        return bool(self.db.is_guarded and self._connection_number == self.db.connection_number)

    def _through_guest(self, sql: Any, params: Any, run: Callable[[], Any], is_plain: bool) -> Any:
        db = self.db
        db.validate_no_broken_transaction()
        orm.warn_if_apps_are_loading(self)
        with db.wrap_database_errors:
            db.step(db.guest.execute(_Work(self, sql, params, run, is_plain)))
        return self.cursor

    def _execute(self, sql: Any, params: Any, *ignored: Any) -> Any:
        if not self._is_guarded:
            return super()._execute(sql, params)
        return self._through_guest(sql, params, lambda: self.cursor.execute(sql, params), True)

    def _executemany(self, sql: Any, param_list: Any, *ignored: Any) -> None:
        if not self._is_guarded:
            super()._executemany(sql, param_list)
            return
        rows = list(param_list)  # a rerun needs them again
        self._through_guest(sql, rows, lambda: self.cursor.executemany(sql, rows), False)

    def callproc(self, procname: Any, params: Any = None, kparams: Any = None) -> Any:
        if kparams is not None or not self._is_guarded:
            return super().callproc(procname, params, kparams)
        self._through_guest(
            self.db.callproc_sql.format(procname),
            None,
            lambda: self.cursor.callproc(procname, *[params] * (params is not None)),
            False,
        )
        return params


class _DebugGuarded(utils.CursorDebugWrapper, Guarded):  # type: ignore[misc]
    pass


class Protected(BaseDatabaseWrapper):  # type: ignore[misc]
    """Goes in front of Django's own wrapper for a database."""

    connector_class: type[Connector]
    callproc_sql = "CALL {}()"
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
        own_tables = self.introspection.get_table_list
        self.introspection.get_table_list = lambda cursor: [
            table for table in own_tables(cursor) if table.name not in OUR_TABLES
        ]

    def step(self, step: Coroutine[Any, Any, None]) -> None:
        drive_step(step, self.connector_class.operational_error)

    def connector(self, params: Any = None) -> Any:
        # The maintenance database, where test databases are made and dropped, gets no ledger.
        settings = replace(self.ridethrough, ledger=False) if self.alias == NO_DB_ALIAS else self.ridethrough
        return self.connector_class.shared(self.alias, params or self.get_connection_params(), settings)

    @property
    def guest(self) -> Guest:
        assert self._guest
        return self._guest

    @property
    def _link(self) -> Any:
        return self.guest.lease.require_line().link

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
            return line.link.connection

        connection = self._connect_through(connect, conn_params)
        if self.connection is None or self._guest is None:  # not a second connection that a caller makes
            reconnect = weakref.WeakMethod(self._replace_connection)
            self._guest = self._guest or Guest(connector.client, connector.policy, lambda: reconnect()())  # type: ignore[misc]
            self._guest.arrive(lines[0] if lines else connection.ridethrough_line)
        return connection

    def _replace_connection(self) -> None:
        kept = {name: getattr(self, name) for name in _BLOCK_STATE}
        dead = self.connection
        self._let_go_of_dead()
        self.connection, self.run_commit_hooks_on_set_autocommit_on, self._replacing = None, False, True
        try:
            self.connect()
            self._apply_autocommit(kept["autocommit"])
        except BaseException:
            self.guest.lease.discard()
            self.connection, self.is_guarded = self.connection or dead, True
            raise
        finally:
            self._replacing = False
            self.__dict__.update(kept)

    def _let_go_of_dead(self) -> None:
        """Before the connection is replaced."""

    def _connect_through(self, connect: Callable[..., Any], conn_params: Any) -> Any:
        """Unless Django's own get_new_connection must run, with `connect` in place of the driver's."""
        return connect()

    def _djangos_connection(self, conn_params: Any) -> Any:
        return super().get_new_connection(conn_params)

    @property
    def _is_dead(self) -> bool:
        """We have closed the connection, and the next statement replaces it."""
        return self.is_guarded and self.connection is not None and self.guest.lease.line is None

    def create_cursor(self, name: str | None = None) -> Any:
        if self._is_dead:
            self.step(self.guest.prepare())
        return super().create_cursor(name)

    def make_cursor(self, cursor: Any) -> Any:
        return Guarded(cursor, self)

    def make_debug_cursor(self, cursor: Any) -> Any:
        return _DebugGuarded(cursor, self)

    def _set_autocommit(self, autocommit: bool) -> None:
        if not self._is_dead:
            self._apply_autocommit(autocommit)

    def _apply_autocommit(self, autocommit: bool) -> None:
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
                    self.step(self.guest.roll_back(self.connection.rollback))
                    return
                self.step(self.guest.commit(self.connection.commit))
        except BaseException:
            self.run_on_commit = []  # Django clears them only after its own errors
            raise

    def _rollback(self) -> None:
        if not self.is_guarded:
            super()._rollback()
            return
        with utils.debug_transaction(self, "ROLLBACK"), self.wrap_database_errors:
            self.step(self.guest.roll_back(self.connection.rollback))

    def set_rollback(self, rollback: bool) -> None:
        super().set_rollback(rollback)
        self.rollback_requested = rollback

    def _close(self) -> None:
        was_dead = self._is_dead
        if self._guest:
            self._guest.leave()
        self.is_guarded = False
        if not was_dead or self._needs_closing_when_dead():
            super()._close()

    def _needs_closing_when_dead(self) -> bool:
        return False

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
