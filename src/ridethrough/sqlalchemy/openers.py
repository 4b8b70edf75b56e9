"""Where each attempt gets its session or connection."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from sqlalchemy import Connection, Engine
from sqlalchemy.orm import Session

from ridethrough.errors import InvalidValue, UsageError
from ridethrough.sqlalchemy.protection import Protection, protect, protection_of, require_seat


def sync_side(handle: Any) -> Any:
    return getattr(handle, "sync_session", None) or getattr(handle, "sync_connection", None) or handle


def connection_of(handle: Any) -> Connection:
    target = sync_side(handle)
    if isinstance(target, Session):
        target.flush()
        return target.connection()
    connection: Connection = target
    return connection


class Connections:
    def __init__(self, engine: Any, is_async: bool) -> None:
        self._engine, self.is_async = protect(engine), is_async

    def protection(self) -> Protection:
        return protection_of(self._engine)

    def prepare(self) -> None:
        pass

    @contextmanager
    def open(self, outer: Any = None) -> Iterator[Any]:
        with ExitStack() as stack:
            if outer is None:
                connection = stack.enter_context(getattr(self._engine, "sync_engine", self._engine).connect())
            else:
                connection = connection_of(outer)
            if self.is_async:
                from sqlalchemy.ext.asyncio import AsyncConnection

                yield AsyncConnection(self._engine, connection)
            else:
                yield connection


class Sessions:
    def __init__(self, factory: Any, is_async: bool) -> None:
        self._factory, self.is_async = factory, is_async

    def protection(self) -> Protection:
        bind = self._factory.kw.get("bind")
        if bind is None:  # a session class may choose its own, as Flask-SQLAlchemy's does
            try:
                bind = sync_side(self._factory()).get_bind()
            except Exception as error:
                raise UsageError("@transactional needs sessions that are bound to one engine.") from error
        return protection_of(protect(bind.engine))

    def prepare(self) -> None:
        pass

    @contextmanager
    def open(self, outer: Any = None) -> Iterator[Any]:
        if isinstance(sync_side(outer), Session):
            yield outer
            return
        joining = {"bind": outer, "join_transaction_mode": "create_savepoint"} if outer else {}
        session = self._factory(expire_on_commit=False, **joining)
        with sync_side(session):
            yield session
            if outer:
                sync_side(session).commit()


class ScopedSessions(Sessions):
    """The scope's own session, so that what it has loaded, such as the signed-in user, can be changed."""

    def __init__(self, scoped: Any, is_async: bool) -> None:
        super().__init__(scoped.session_factory, is_async)
        self._scoped = scoped

    def prepare(self) -> None:
        session = sync_side(self._scoped())
        earlier = require_seat(session.connection()).guest.transaction if session.in_transaction() else None
        if (
            session.new
            or session.deleted
            or any(map(session.is_modified, session.dirty))
            or (earlier and earlier.wrote)
        ):
            raise UsageError(
                "The scoped session has changes that a rerun would lose. Commit them before this call."
            )
        session.commit()
        session.expire_all()  # so that the function reads them inside its own transaction

    @contextmanager
    def open(self, outer: Any = None) -> Iterator[Any]:
        session = sync_side(handle := self._scoped())
        if outer is not None:
            with super().open(outer) as handle:
                yield handle
            return
        expires, session.expire_on_commit = session.expire_on_commit, False
        try:
            yield handle
        except BaseException:
            session.rollback()
            raise
        finally:
            session.expire_on_commit = expires


Opener = Connections | Sessions


def opener_for(source: Any) -> Opener:
    is_async = type(source).__module__.startswith("sqlalchemy.ext.asyncio")
    if isinstance(getattr(source, "sync_engine", source), Engine) and not hasattr(source, "run_sync"):
        return Connections(source, is_async)
    if hasattr(source, "session_factory"):
        return ScopedSessions(source, is_async)
    if callable(source) and hasattr(source, "kw"):
        return Sessions(source, is_async)
    raise InvalidValue("This takes a sessionmaker or an engine, as in @transactional(Session).")
