"""ORM calls a second, protected and not, with no faults. Arguments filter the rows."""

import asyncio

import sqlalchemy as sa
from django.db import connections, models, transaction
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from support import django_connection, places, race, repeat, repeat_async, report_if_wanted, some_id

import ridethrough.django
from ridethrough.sqlalchemy import protect, transactional


class Base(orm.DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    item: orm.Mapped[str]


class Stock(Base):
    __tablename__ = "stock"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    name: orm.Mapped[str]


class DjangoOrder(models.Model):
    item = models.TextField()

    class Meta:
        app_label, db_table = "shop", "orders"


class DjangoStock(models.Model):
    name = models.TextField()

    class Meta:
        app_label, db_table = "shop", "stock"


def add_one(session):
    session.add(Order(item="tea"))


def with_sqlalchemy(url, driver, is_async):
    def committing(work):
        return lambda session: (work(session), session.commit())

    works = {
        "transaction": committing(add_one),
        "@transactional": committing(add_one),
        "1,000-row transaction": committing(
            lambda session: session.add_all(Order(item="tea") for _ in range(1000))
        ),
        "autocommit write": committing(add_one),
        "one-row read": lambda session: session.get(Stock, some_id()),
        "5,000-row read": lambda session: session.scalars(sa.select(Stock).limit(5000)).all(),
    }

    def contender(runner, engine, work, decorated):
        sessions = (async_sessionmaker if is_async else orm.sessionmaker)(engine)

        def call():
            with sessions() as session:
                work(session)

        async def call_async():
            async with sessions() as session:
                await session.run_sync(work)

        async def add_one_async(session):
            add_one(session)

        if is_async:
            return repeat_async(runner, transactional(sessions)(add_one_async) if decorated else call_async)
        return repeat(transactional(sessions)(add_one) if decorated else call)

    def measure(name):
        create = create_async_engine if is_async else sa.create_engine
        address = url.replace("://", f"+{driver}://")
        options = {"isolation_level": "AUTOCOMMIT"} if "autocommit" in name else {}
        engines = {
            "ours": protect(create(address, **options)),
            "unprotected": create(address, **options),
            "with pre-ping": create(address, pool_pre_ping=True, **options),
        }
        with asyncio.Runner() as runner:
            rates = race(
                {
                    key: contender(runner, engine, works[name], key == "ours" and "@" in name)
                    for key, engine in engines.items()
                }
            )
            for engine in engines.values():
                runner.run(engine.dispose()) if is_async else engine.dispose()
        return rates

    return {name: lambda name=name: measure(name) for name in works}


def with_django(url):
    aliases = {
        "ours": django_connection(url).alias,
        "unprotected": django_connection(url, "django.db.backends").alias,
        "with health checks": django_connection(
            url, "django.db.backends", CONN_HEALTH_CHECKS=True, CONN_MAX_AGE=None
        ).alias,
    }

    def create(alias):
        return lambda: DjangoOrder.objects.using(alias).create(item="tea")

    def as_request(call, alias):
        connection = connections[alias]

        def request():
            connection.health_check_done = False  # as the start of a request leaves it
            call()

        return request

    def decorated(alias):
        decorate = ridethrough.django.transactional if alias.startswith("ridethrough") else transaction.atomic
        return decorate(using=alias)(create(alias))

    works = {
        "transaction": lambda alias: transaction.atomic(alias)(create(alias)),
        "@transactional": decorated,
        "1,000-row transaction": lambda alias: (
            lambda: DjangoOrder.objects.using(alias).bulk_create(DjangoOrder(item="tea") for _ in range(1000))
        ),
        "autocommit write": create,
        "one-row read": lambda alias: lambda: DjangoStock.objects.using(alias).get(id=some_id()),
        "5,000-row read": lambda alias: lambda: list(DjangoStock.objects.using(alias)[:5000]),
        "connect, transaction, close": lambda alias: lambda: (decorated(alias)(), connections[alias].close()),
    }
    return {
        name: lambda work=work: race(
            {key: repeat(as_request(work(alias), alias)) for key, alias in aliases.items()}
        )
        for name, work in works.items()
    }


DRIVERS = {
    "PostgreSQL": [("psycopg", False), ("psycopg2", False), ("psycopg", True), ("asyncpg", True)],
    "MySQL": [("pymysql", False), ("mysqldb", False), ("aiomysql", True)],
}

if __name__ == "__main__":
    for system, place, url in places():
        interfaces = {
            f"{driver}{' async' * is_async}": with_sqlalchemy(url, driver, is_async)
            for driver, is_async in DRIVERS[system]
        }
        for interface, rows in (interfaces | {"Django": with_django(url)}).items():
            for name, measure in rows.items():
                report_if_wanted(f"{place}, {interface}, {name}", measure)
        connections.close_all()
