import asyncio
import contextlib
from functools import partial

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.operations import Operations
from apps import SQLALCHEMY
from sqlalchemy import event, text
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.ext.mutable import MutableDict
from sqlalchemy.orm import (
    DeclarativeBase,
    Mapped,
    Session,
    mapped_column,
    relationship,
    scoped_session,
    sessionmaker,
)
from sqlalchemy.util import await_only
from support import QUICK, backends, items, round_trips

from ridethrough import CommitUnknown, UsageError
from ridethrough.lab import wait_until
from ridethrough.sqlalchemy import on_commit, protect, resolve, stats, transactional
from ridethrough.sqlalchemy import url as url_for

every_driver = pytest.mark.parametrize("front_end", SQLALCHEMY)
CONFLICT = text("SELECT fail('40001')")


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    item: Mapped[str] = mapped_column(sa.Text)


class Account(Base):
    __tablename__ = "accounts"
    id: Mapped[int] = mapped_column(primary_key=True)
    balance: Mapped[int]


class Cart(Base):
    __tablename__ = "carts"
    id: Mapped[int] = mapped_column(primary_key=True)
    notes = mapped_column(MutableDict.as_mutable(JSONB))
    lines: Mapped[list["Line"]] = relationship(back_populates="cart", cascade="all, delete-orphan")


class Line(Base):
    __tablename__ = "lines"
    id: Mapped[int] = mapped_column(primary_key=True)
    cart_id: Mapped[int] = mapped_column(sa.ForeignKey("carts.id"))
    cart: Mapped[Cart] = relationship(back_populates="lines")


class Holder:
    """Keeps an object where the decorator cannot see it beforehand."""


def conflicts(times=1):
    remaining = [times]

    def conflict(session):
        session.flush()
        if remaining[0]:
            remaining[0] -= 1
            session.execute(CONFLICT)

    return conflict


def connected(app, function, **options):
    def run():
        with app.sync_engine.connect().execution_options(**options) as connection:
            return function(connection)

    return app.runner.call(run)


@every_driver
@pytest.mark.parametrize("how", ["argument", "closure", "hidden", "undecorated", "autocommit"])
def test_add_all_gets_the_committed_attempts_ids(app, direct, relay, how):
    (holder := Holder()).orders = orders = [Order(item=str(n)) for n in range(2500)]
    conflict = conflicts()

    def plainly(connection):
        with Session(connection, expire_on_commit=False) as session:
            session.add_all(orders)
            session.commit()

    faults = [relay.drop_reply_to("INSERT"), relay.drop_reply_to("COMMIT")]
    if how == "argument":
        app.with_session(lambda session, rows: (session.add_all(rows), conflict(session)), orders)
    elif how in ("closure", "hidden"):
        app.with_session(lambda session: (session.add_all(holder.orders), conflict(session)))
    else:
        connected(app, plainly, **{"isolation_level": "AUTOCOMMIT"} if how == "autocommit" else {})
    assert [fault.times_fired for fault in faults] == [1, 1]
    assert direct.query("SELECT id, item FROM orders ORDER BY id") == [
        (order.id, order.item) for order in orders
    ]
    assert orders[0].id > 1


@every_driver
def test_a_parent_made_outside_is_saved_once_with_its_children(app, direct):
    connected(app, lambda connection: (Base.metadata.create_all(connection), connection.commit()))
    cart, conflict = Cart(lines=[Line()]), conflicts(2)

    def fill(session, cart):
        session.add(cart)
        session.flush()
        cart.lines.append(Line())
        conflict(session)

    app.with_session(fill, cart)
    assert direct.query("SELECT id FROM carts") == [(cart.id,)] == [(3,)]
    assert direct.query("SELECT id, cart_id FROM lines ORDER BY id") == [(line.id, 3) for line in cart.lines]
    assert len(cart.lines) == 2


@every_driver
@pytest.mark.parametrize("save", ["add", "merge"])
def test_a_change_to_an_outside_object_is_made_once_or_refused(app, direct, save):
    def deposit(session, account):
        account.balance += 1
        getattr(session, save)(account)
        conflict(session)

    account, conflict = app.with_session(lambda session: session.get(Account, 1)), conflicts()
    app.with_session(deposit, account)
    (holder := Holder()).account, conflict = (
        app.with_session(lambda session: session.get(Account, 2)),
        conflicts(),
    )
    with pytest.raises(UsageError, match=r"Account .* balance"):
        app.with_session(lambda session: deposit(session, holder.account))
    assert direct.query("SELECT balance FROM accounts ORDER BY id") == [(101,), (100,)]


@every_driver
def test_a_body_that_commits_by_itself_is_not_run_again(app, direct):
    def body(session):
        session.add(Order(item="saved"))
        session.commit()
        session.execute(CONFLICT)

    with pytest.raises(sa.exc.DBAPIError) as raised:
        app.with_session(body)
    assert "is saved" in raised.value.__notes__[-1] and items(direct) == ["saved"]


@every_driver
def test_an_engine_gives_a_connection_and_autocommit_gives_way(open_app, url, direct):
    def body(connection):
        connection.execute(sa.insert(Order).values(item="tea"))
        if not attempts:
            attempts.append(connection.execute(text("SELECT 1")))
            connection.execute(CONFLICT)

    app, attempts = open_app(url, engine_options={"isolation_level": "AUTOCOMMIT"}), []
    app.with_session(body, source=app.engine)
    assert items(direct) == ["tea"]


@every_driver
def test_a_replacement_has_the_isolation_events_and_settings_of_the_old(open_app, url, relay):
    app = open_app(url, engine_options={"pool_size": 1, "max_overflow": 0})

    @event.listens_for(app.sync_engine, "connect")
    def set_up(connection, record):
        connection.cursor().execute("SET TimeZone = 'Asia/Tokyo'")
        connection.commit()

    def look(connection):
        names = ("transaction_isolation", "TimeZone", "work_mem")
        return [connection.exec_driver_sql(f"SHOW {name}").scalar() for name in names]

    def body(connection):
        connection.execute(text("SET work_mem = '9MB'"))
        connection.commit()
        connection.execute(text("SET work_mem = '1MB'"))
        connection.rollback()
        assert relay.disconnect()
        return look(connection)

    assert connected(app, body, isolation_level="SERIALIZABLE") == ["serializable", "Asia/Tokyo", "9MB"]
    assert connected(app, look)[:2] == ["read committed", "Asia/Tokyo"]


@every_driver
def test_a_connection_that_holds_a_lock_is_never_replaced_in_silence(app, relay, direct):
    def body(connection):
        connection.execute(text("SELECT pg_advisory_lock(1)"))
        connection.commit()
        fault = relay.drop_reply_to("COMMIT")
        connection.execute(sa.insert(Order).values(item="locked"))
        connection.commit()
        assert fault.times_fired == 1
        connection.execute(sa.insert(Order).values(item="not locked"))

    with pytest.raises(sa.exc.DBAPIError):
        connected(app, body)
    assert items(direct) == ["locked"] and app.autocommit("SELECT 1") == [(1,)]


@every_driver
def test_server_side_cursors_and_executemany(app, relay, direct):
    def stream(connection):
        return sum(n for (n,) in connection.execute(text("SELECT generate_series(1, 3000)")))

    def many(connection):
        connection.execute(text("INSERT INTO orders (item) VALUES (:item)"), [{"item": "a"}, {"item": "b"}])

    connected(app, stream, stream_results=True)
    relay.disconnect()
    assert connected(app, stream, stream_results=True) == 3000 * 3001 // 2
    fault = relay.drop_reply_to("COMMIT")
    connected(app, many, isolation_level="AUTOCOMMIT")
    assert (fault.times_fired, items(direct)) == (1, ["a", "b"])


@every_driver
def test_statements_that_need_autocommit_and_the_programs_own_commit(app, relay, direct):
    def own_commit(connection):
        connection.execute(sa.insert(Order).values(item="tea"))
        connection.execute(text("COMMIT"))

    app.autocommit("VACUUM orders")
    fault = relay.drop_reply_to("COMMIT")
    with pytest.raises(CommitUnknown):
        connected(app, own_commit)
    assert (fault.times_fired, items(direct)) == (1, ["tea"])


@pytest.mark.parametrize("front_end", ["sqlalchemy-psycopg", "sqlalchemy-psycopg2"])
@pytest.mark.parametrize("then_ours", [False, True])
def test_work_on_the_drivers_cursor_is_settled_too(app, relay, direct, then_ours):
    def body(connection):
        with connection.begin():
            connection.connection.cursor().execute("INSERT INTO orders (item) VALUES ('raw')")
            if then_ours:
                connection.execute(text("SELECT 1"))

    relay.let_through("SAVEPOINT ridethrough")  # the read guard stops the first COMMIT
    fault = relay.drop_reply_to("COMMIT")
    connected(app, body)
    assert fault.times_fired == 1 and items(direct) == ["raw"]


@every_driver
def test_a_ledger_dropped_under_the_engine(app, direct):
    app.with_session(lambda session: session.add(Order(item="first")))
    direct.query("DROP SCHEMA ridethrough CASCADE")
    app.with_session(lambda session: session.add(Order(item="second")))
    assert items(direct) == ["first", "second"]


@every_driver
def test_a_first_statement_that_the_driver_refuses_leaves_the_rest_in_a_transaction(app, direct):
    insert = text("INSERT INTO orders (item) VALUES (:item)")

    def refused_then(connection, end):
        with pytest.raises(sa.exc.StatementError):
            connection.execute(insert, {"item": object()})
        connection.execute(insert, {"item": end.__name__})
        end(connection)

    for end in (sa.Connection.rollback, sa.Connection.commit) * 2:  # the second time, it is prepared
        connected(app, lambda connection, end=end: refused_then(connection, end))
    assert items(direct) == ["commit", "commit"]


@every_driver
def test_a_refused_begin_stops_its_statement(standby, open_app):
    app = open_app(standby.url + "?target_session_attrs=standby")

    def read(item, **options):
        query = text("SELECT count(*) FROM orders WHERE item = :item")
        return connected(app, lambda connection: connection.scalar(query, {"item": item}), **options)

    for item in ("unprepared", "prepared", object()):
        with pytest.raises(sa.exc.StatementError, match=r"serializable|adapt"):
            read(item, isolation_level="SERIALIZABLE")
        assert read("tea") == 0


@every_driver
def test_a_column_added_under_a_prepared_statement_costs_no_retry(app, direct, events):
    insert = "INSERT INTO orders (item) VALUES ('tea') RETURNING *"
    calls = [
        lambda: app.autocommit(insert),
        lambda: app.transaction(lambda tx: tx.sql(insert)),
        lambda: app.transactional(lambda tx: tx.sql("SELECT 1") and tx.sql(insert)),
    ]
    for number, call in enumerate(calls):
        for _ in range(7):
            call()
        direct.query(f"ALTER TABLE orders ADD more{number} int")
        assert len(call()[0]) == 3 + number
    assert (len(items(direct)), events) == (24, [])


@pytest.mark.parametrize("front_end", ["sqlalchemy-asyncpg"])
class TestAsyncpg:
    @pytest.mark.parametrize("arm", ["drop_reply_to", "hold_reply_to"])
    def test_a_lost_reply_to_a_new_statements_description(self, app, direct, relay, arm):
        """The server counts as active meanwhile."""
        app.autocommit("SELECT 1")
        fault = getattr(relay, arm)("BEGIN")
        app.transaction(lambda tx: tx.sql(app.system.insert("tea")))
        assert (fault.times_fired, items(direct)) == (1, ["tea"])

    def test_text_that_cannot_be_encoded_is_not_retried(self, app, events):
        with pytest.raises(UnicodeEncodeError):
            app.autocommit("SELECT '\ud800'")
        assert events == []


@every_driver
def test_round_trips(app, relay, front_end):
    count = partial(round_trips, relay)
    insert, select = "INSERT INTO orders (item) VALUES ('tea')", "SELECT 1"
    counts = [
        count(lambda: app.transaction(lambda tx: tx.sql(insert))),
        count(lambda: connected(app, lambda connection: connection.execute(text(select)))),
        *(
            connected(
                app,
                lambda connection, sql=sql: count(lambda: connection.execute(text(sql))),
                isolation_level="AUTOCOMMIT",
            )
            for sql in (insert, select)
        ),
    ]
    # Unprotected, every driver takes 3, 3, 1 and 1.
    expected = {"sqlalchemy-psycopg2": [3, 3, 2, 2], "sqlalchemy-asyncpg": [2, 2, 2, 2]}
    assert counts == expected.get(front_end, [2, 2, 2, 1])


@every_driver
def test_rotating_passwords_and_a_wrong_one(open_app, server, direct, database, relay):
    role, password = f"role_{database}", ["first"]
    direct.query(f"CREATE ROLE {role} SUPERUSER LOGIN PASSWORD 'first'")
    app = open_app(f"postgresql://{role}@127.0.0.1:{relay.port}/{database}")
    event.listen(
        app.sync_engine,
        "do_connect",
        lambda dialect, record, args, params: params.update(password=password[0]),
    )
    app.autocommit("SELECT 1")
    direct.query(f"ALTER ROLE {role} PASSWORD 'second'")
    relay.disconnect()
    with pytest.raises(Exception, match="password authentication failed"):
        app.autocommit("SELECT 1")
    password[0] = "second"
    fault = relay.drop_reply_to("COMMIT")
    app.with_session(lambda session: session.add(Order(item="tea")))
    assert (fault.times_fired, items(direct)) == (1, ["tea"])


def test_a_creator(cluster):
    import psycopg2

    relay = cluster.relay()
    engine = protect(
        sa.create_engine("postgresql+psycopg2://", creator=lambda: psycopg2.connect(cluster.url_via(relay)))
    )
    place = transactional(sessionmaker(engine))(lambda session, item: session.add(Order(item=item)))
    fault = relay.drop_reply_to("COMMIT")
    place("before")
    relay.target = cluster.fail_over().port
    place("after")
    assert (fault.times_fired, items(cluster.primary)) == (1, ["before", "after"])
    assert stats(engine)["primaries_found"] == 1
    engine.dispose()


def test_an_async_creator_runs_on_the_applications_loop(url, relay, direct):
    import asyncpg

    async def main():
        loop, ran = asyncio.get_running_loop(), []

        async def connect():
            assert asyncio.get_running_loop() is loop
            return await asyncpg.connect(url)

        async def hook():
            ran.append(items(direct))

        engine = protect(create_async_engine("postgresql+asyncpg://", async_creator=connect))

        @transactional(async_sessionmaker(engine))
        async def place(session):
            session.add(Order(item="tea"))
            on_commit(session, hook)

        fault = relay.drop_reply_to("COMMIT")
        await place()
        await engine.dispose()
        assert (fault.times_fired, ran) == (1, [["tea"]])

    asyncio.run(main())


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_a_cancelled_commit_has_its_token(url, relay, direct, driver):
    async def main():
        engine = protect(create_async_engine(url_for(url, driver)))

        @transactional(engine)
        async def place(connection):
            await connection.execute(sa.insert(Order).values(item="tea"))

        fault, task = relay.hold_reply_to("COMMIT"), asyncio.create_task(place())
        await asyncio.to_thread(fault.wait)
        task.cancel()
        with pytest.raises(asyncio.CancelledError) as raised:
            await task
        assert await resolve(engine, raised.value.token) is True
        await place()
        await engine.dispose()

    asyncio.run(main())
    assert items(direct) == ["tea"] * 2


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
@pytest.mark.parametrize("source", [async_sessionmaker, lambda engine: engine], ids=["session", "engine"])
def test_a_cancellation_on_the_way_back_to_the_pool_says_that_it_committed(url, direct, driver, source):
    async def main():
        engine = protect(create_async_engine(url_for(url, driver)))

        @transactional(source(engine))
        async def place(handle):
            await handle.execute(sa.insert(Order).values(item="tea"))
            event.listen(engine.sync_engine, "reset", cancel, once=True)

        def cancel(*_):
            task.cancel()
            await_only(asyncio.sleep(0))

        task = asyncio.create_task(place())
        with pytest.raises(asyncio.CancelledError) as raised:
            await task
        assert await resolve(engine, raised.value.token) is True
        await engine.dispose()

    asyncio.run(main())
    assert items(direct) == ["tea"]


def test_a_cancellation_between_the_functions_own_commit_and_its_end_does_not(url, direct):
    async def main():
        engine = protect(create_async_engine(url_for(url, "asyncpg")))

        @transactional(async_sessionmaker(engine))
        async def place(session):
            session.add(Order(item="first half"))
            await session.commit()
            raise asyncio.CancelledError

        with pytest.raises(asyncio.CancelledError) as raised:
            await place()
        await engine.dispose()
        return raised.value

    assert not hasattr(asyncio.run(main()), "token") and items(direct) == ["first half"]


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_a_login_that_outlives_its_cancellation_is_closed(direct, driver):
    async def main():
        engine = protect(create_async_engine(url_for(direct.url, driver)))
        dialling, loop = asyncio.Event(), asyncio.get_running_loop()

        @event.listens_for(engine.sync_engine, "do_connect")
        def connect(dialect, record, args, params):
            if asyncio._get_running_loop() is loop:  # and not the prober's
                dialling.set()
                with contextlib.suppress(asyncio.CancelledError):  # as wait_for may on Python 3.11
                    await_only(asyncio.sleep(60))
                made.append(dialect.connect(*args, **params))
                return made[-1]
            return None

        task = asyncio.create_task(engine.connect().start())
        await dialling.wait()
        task.cancel()
        await asyncio.to_thread(wait_until, lambda: made and is_closed(made[0].driver_connection))
        assert task.cancelled() and len(made) == 1
        await engine.dispose()

    def is_closed(connection):
        return connection.closed if driver == "psycopg" else connection.is_closed()

    made = []
    asyncio.run(main())


@pytest.mark.parametrize("level", ["READ COMMITTED", "AUTOCOMMIT"])
def test_asyncpgs_command_timeout_keeps_its_type(url, direct, level):
    async def main():
        options = {"isolation_level": level, "connect_args": {"command_timeout": 1.5}}
        engine = protect(create_async_engine(url_for(url, "asyncpg"), **options))

        async def place(seconds):
            async with engine.begin() as connection:
                await connection.execute(slow_insert, {"seconds": seconds})

        await place(0)  # so that it is prepared
        with pytest.raises(TimeoutError):
            await place(60)
        await place(0)
        await engine.dispose()

    slow_insert = text("INSERT INTO orders (item) SELECT 'tea' FROM pg_sleep(:seconds)")
    asyncio.run(main())
    assert items(direct) == ["tea"] * 2


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_sqlalchemys_own_spelling_of_a_host_list(cluster, driver):
    hosts = "&".join(f"host=127.0.0.1:{node.port}" for node in reversed(cluster.nodes))
    engine = protect(sa.create_engine(f"postgresql+{driver}://postgres:{cluster.password}@/postgres?{hosts}"))
    with engine.connect() as connection:
        assert connection.scalar(text("SELECT inet_server_port()")) == cluster.primary.port
    engine.dispose()


@every_driver
def test_alembic_migrates_and_leaves_the_ledger_alone(app, direct):
    def migrate(connection):
        context = MigrationContext.configure(connection, opts={"include_schemas": True})
        with context.begin_transaction():
            Operations(context).add_column("orders", sa.Column("note", sa.Text))
            with context.autocommit_block():
                Operations(context).create_index("by_note", "orders", ["note"], postgresql_concurrently=True)
        return [str(change) for change in compare_metadata(context, sa.MetaData())]

    changes = connected(app, migrate)
    assert any("by_note" in change for change in changes) and not any("slot" in change for change in changes)
    assert direct.value("SELECT to_regclass('ridethrough.slot')")


def test_flask_sqlalchemy(url, relay, direct):
    from flask import Flask
    from flask_sqlalchemy import SQLAlchemy

    flask, db, conflict = Flask(__name__), SQLAlchemy(), conflicts()
    flask.config["SQLALCHEMY_DATABASE_URI"] = url_for(url)
    db.init_app(flask)
    with flask.app_context():
        protect(db.engine, policy=QUICK)

    @flask.post("/<item>")
    @transactional(db.session)
    def place(session, item):
        db.session.add(order := Order(item=item))
        conflict(session)
        return {"id": order.id}

    fault = relay.drop_reply_to("COMMIT")
    answer = flask.test_client().post("/tea").json
    assert fault.times_fired == 1 and direct.query("SELECT id, item FROM orders") == [(answer["id"], "tea")]
    with flask.app_context():
        db.engine.dispose()


def test_sqlmodel(url, relay, direct):
    import sqlmodel

    class Purchase(sqlmodel.SQLModel, table=True):
        __tablename__ = "orders"
        id: int | None = sqlmodel.Field(default=None, primary_key=True)
        item: str

    engine, conflict = protect(sqlmodel.create_engine(url_for(url)), policy=QUICK), conflicts()

    @transactional(sessionmaker(engine, class_=sqlmodel.Session))
    def place(session, purchase):
        session.add(purchase)
        conflict(session)
        return session.exec(sqlmodel.select(Purchase)).one()

    fault = relay.drop_reply_to("COMMIT")
    assert place(Purchase(item="tea")).id == direct.value("SELECT id FROM orders") == 2
    assert fault.times_fired == 1
    engine.dispose()


def test_nested_functions_of_either_kind_join(url, direct):
    engine = protect(sa.create_engine(url_for(url)))

    @transactional(engine)
    def core(connection, item, then=None):
        connection.execute(sa.insert(Order).values(item=item))
        return then and then()

    @transactional(sessionmaker(engine))
    def orm(session, item, then=None):
        session.add(Order(item=item))
        return then and then()

    def failing():
        with contextlib.suppress(ZeroDivisionError):
            core("undone", lambda: orm("undone too", lambda: 1 / 0))

    core("a", lambda: orm("b", lambda: core("c", failing)))
    with pytest.raises(ZeroDivisionError):
        orm("no", lambda: (core("no"), 1 / 0))
    assert items(direct) == ["a", "b", "c"]
    engine.dispose()


@every_driver
def test_disposing_leaves_no_connection(app, direct, relay):
    from ridethrough.lab import wait_until

    fault = relay.drop_reply_to("COMMIT")
    app.with_session(lambda session: session.add(Order(item="tea")))
    app.runner.call(app.sync_engine.dispose)
    wait_until(lambda: not backends(direct) and not stats(app.engine)["connections"])
    assert fault.times_fired == 1


@pytest.fixture
def carts(url):
    engine = protect(sa.create_engine(url_for(url)), policy=QUICK)
    Base.metadata.create_all(engine)
    with (sessions := sessionmaker(engine, expire_on_commit=False)).begin() as session:
        session.add(Cart(notes={"n": 0}, lines=[Line(), Line()]))
    yield sessions
    engine.dispose()


def load_cart(sessions, with_lines=True):
    with sessions() as session:
        cart = session.get(Cart, 1)
        return cart.lines and cart if with_lines else cart


def test_changes_in_place_and_orphans_are_undone_before_a_rerun(carts, direct):
    @transactional(carts)
    def change(session, cart):
        session.add(cart)
        cart.notes["n"] += 1
        cart.notes.setdefault("new", True)
        cart.lines.pop()
        conflict(session)

    conflict = conflicts(2)
    change(load_cart(carts))
    assert direct.query("SELECT notes, (SELECT count(*) FROM lines) FROM carts") == [
        ({"n": 1, "new": True}, 1)
    ]


@pytest.mark.parametrize("with_lines", [False, True])
def test_a_backref_adds_one_child_or_is_refused(carts, direct, with_lines):
    class Service:
        cart = None

        @transactional(carts)
        def add_line(self, session, find_cart=None):
            session.add(Line(cart=self.cart or find_cart()))
            conflict(session)

    (service := Service()).cart, conflict = load_cart(carts, with_lines), conflicts()
    service.add_line()
    hidden, conflict = load_cart(carts, with_lines), conflicts()
    with pytest.raises(UsageError, match="lines"):
        Service().add_line(lambda: hidden)
    assert direct.value("SELECT count(*) FROM lines") == 3


def test_what_a_scoped_session_had_loaded_can_be_changed(carts, direct):
    scoped, conflict = scoped_session(carts), conflicts()
    account = scoped.get(Account, 1)

    @transactional(scoped)
    def deposit(session):
        account.balance += 1
        conflict(session)

    deposit()
    assert direct.value("SELECT balance FROM accounts WHERE id = 1") == account.balance == 101
    scoped.add(Order(item="unsaved"))
    with pytest.raises(UsageError, match="Commit them"):
        deposit()
    scoped.remove()


def test_a_body_that_closes_rolls_back_or_uses_up_a_generator(carts, direct):
    def closing(session):
        with session:
            session.add(Order(item="no"))

    def recovering(session):
        with contextlib.suppress(sa.exc.IntegrityError):
            session.execute(sa.insert(Order).values(item=None))
        session.rollback()
        session.add(Order(item=session.scalar(text("SHOW transaction_isolation"))))
        conflict(session)

    def draining(session):
        session.add_all(orders)
        conflict(session)

    conflict = conflicts()
    transactional(carts, isolation="serializable")(recovering)()
    orders, conflict = (Order(item=item) for item in "no"), conflicts()
    for body in (closing, draining):
        with pytest.raises(UsageError):
            transactional(carts)(body)()
    assert items(direct) == ["serializable"]


@every_driver
def test_a_setting_whose_scope_is_a_parameter_is_never_dropped(app, relay):
    def body(connection):
        connection.execute(sa.select(sa.func.set_config("work_mem", "9MB", False)))
        connection.commit()
        relay.disconnect()
        connection.execute(text("SELECT 1"))

    with pytest.raises(sa.exc.DBAPIError):
        connected(app, body)


def test_asyncpgs_own_copy_and_a_stray_task_are_not_repeated(url, direct):
    async def main():
        engine, tasks, go = (
            protect(create_async_engine(url_for(url, "asyncpg")), policy=QUICK),
            [],
            asyncio.Event(),
        )

        async def audit():
            await go.wait()
            async with engine.begin() as connection:
                await connection.execute(sa.insert(Order).values(item="audit"))

        @transactional(engine)
        async def load(connection):
            driver = (await connection.get_raw_connection()).driver_connection
            await driver.copy_records_to_table("orders", records=[("copied",)], columns=["item"])
            tasks.append(asyncio.create_task(audit()))
            if len(tasks) == 1:
                await connection.execute(CONFLICT)

        await load()
        go.set()
        await asyncio.gather(*tasks, return_exceptions=True)
        await engine.dispose()

    asyncio.run(main())
    assert items(direct) == ["copied", "audit"]
