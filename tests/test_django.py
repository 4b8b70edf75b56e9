import asyncio
import contextlib
import os
import subprocess
import sys
import types
from functools import partial

import pytest
from apps import DJANGO, set_up_django
from asgiref.sync import sync_to_async
from django.core.exceptions import ImproperlyConfigured
from django.core.files.uploadedfile import SimpleUploadedFile
from django.core.management import BaseCommand, call_command
from django.db import Error, IntegrityError, OperationalError, connections, models, transaction
from django.db.backends.signals import connection_created
from django.http import JsonResponse
from django.test import Client, override_settings
from django.test.utils import CaptureQueriesContext
from django.urls import path
from support import items, round_trips

from ridethrough import UsageError
from ridethrough.django import transactional
from ridethrough.django.settings import check_databases

set_up_django()
pytestmark = pytest.mark.parametrize("front_end", DJANGO)


def model(name, table, base=models.Model, **fields):
    meta = type("Meta", (), {"app_label": "shop", "db_table": table})
    return type(name, (base,), {"__module__": __name__, "Meta": meta, **fields})


Order = model("Order", "orders", item=models.TextField())
Account = model("Account", "accounts", balance=models.IntegerField())
Gift = model("Gift", "gifts", base=Order, note=models.TextField())
Line = model("Line", "lines", order=models.ForeignKey(Order, models.CASCADE))


class Holder:
    """Keeps an object where the decorator cannot see it beforehand."""


@pytest.fixture
def shop(app):
    """The app, as the database that every model goes to."""
    router = types.SimpleNamespace(
        db_for_read=lambda *_, **__: app.alias, db_for_write=lambda *_, **__: app.alias
    )
    with override_settings(DATABASE_ROUTERS=[router]):
        with app.connection.schema_editor() as editor:
            editor.create_model(Gift)
            editor.create_model(Line)
        app.transactional_ = transactional(using=app.alias)
        yield app


def conflicts(app):
    remaining = [None]
    return lambda: remaining and (remaining.pop(), app.sql("SELECT fail('40001')"))


def test_autocommit_writes_are_exactly_once(shop, relay, direct):
    fault = relay.drop_reply_to("COMMIT", times=3)
    order = Order.objects.create(item="tea")
    assert Account.objects.filter(id=1).update(balance=models.F("balance") + 1) == 1
    assert asyncio.run(Order.objects.acreate(item="async")).id == order.id + 1
    asyncio.run(sync_to_async(connections.close_all)())
    assert fault.times_fired == 3
    assert (items(direct), direct.value("SELECT sum(balance) FROM accounts")) == (["tea", "async"], 201)


def test_the_orms_own_transactions_rerun_whole(shop, relay, direct):
    def with_a_lost_commit(call):
        fault = relay.drop_request("COMMIT")
        result = call()
        assert fault.times_fired == 1
        return result

    orders = with_a_lost_commit(
        lambda: Order.objects.bulk_create((Order(item=item) for item in "abc"), batch_size=2)
    )
    assert direct.query("SELECT id, item FROM orders ORDER BY id") == [
        (order.id, order.item) for order in orders
    ]
    assert orders[0].id == 4

    for order in orders:
        order.item = models.functions.Concat("item", models.Value("!"))
    assert with_a_lost_commit(lambda: Order.objects.bulk_update(orders, ["item"], batch_size=2)) == 3
    assert items(direct) == ["a!", "b!", "c!"]

    gift = Gift(item="gift", note="for you")
    with_a_lost_commit(gift.save)
    assert direct.query("SELECT order_ptr_id FROM gifts") == [(gift.pk,)] == [(8,)]

    Line.objects.create(order=gift)
    assert with_a_lost_commit(Order.objects.get(pk=gift.pk).delete)[0] >= 1
    assert items(direct) == ["a!", "b!", "c!"]


def test_an_object_carried_into_a_rerun_is_reset_or_refused(shop, direct):
    (holder := Holder()).order, conflict = Order(item="tea"), conflicts(shop)
    shop.transactional_(lambda: (holder.order.save(), Line.objects.create(order=holder.order), conflict()))()
    assert direct.query("SELECT order_id FROM lines") == [(holder.order.id,)] == [(2,)]

    def deposit(account):
        account.balance += 1
        account.save()
        conflict()

    conflict = conflicts(shop)
    shop.transactional_(deposit)(Account.objects.get(id=1))
    holder.account, conflict = Account.objects.get(id=2), conflicts(shop)
    with pytest.raises(UsageError, match=r"Account .* balance"):
        shop.transactional_(lambda: deposit(holder.account))()
    assert direct.query("SELECT balance FROM accounts ORDER BY id") == [(101,), (100,)]


def test_an_error_from_a_commit_hook_is_raised_with_a_note_and_never_rerun(shop, direct):
    @shop.transactional_
    def place():
        Order.objects.create(item="tea")
        transaction.on_commit(lambda: shop.sql("SELECT fail('40P01')"), shop.alias)

    with pytest.raises(OperationalError) as raised:
        place()
    assert "is saved" in raised.value.__notes__[-1] and items(direct) == ["tea"]


def test_ctrl_c_in_a_commit_hook_says_that_it_committed(shop, direct):
    def interrupt():
        raise KeyboardInterrupt

    @shop.transactional_
    def place():
        Order.objects.create(item="tea")
        transaction.on_commit(interrupt, shop.alias)

    with pytest.raises(KeyboardInterrupt) as raised:
        place()
    assert shop.resolve(raised.value.token) is True and items(direct) == ["tea"]


def test_atomics_silent_rollback_is_raised_unless_it_was_asked_for(shop, direct):
    @shop.transactional_
    def place(ask):
        Order.objects.create(item="no")
        with contextlib.suppress(IntegrityError):
            Order.objects.create(item=None)
        if ask:
            transaction.set_rollback(True, shop.alias)

    place(True)
    with pytest.raises(IntegrityError):
        place(False)
    assert items(direct) == []


def test_a_write_to_another_database_stops_the_rerun(shop, open_app, url, direct):
    other = open_app(url)

    @shop.transactional_
    def place():
        Order.objects.using(other.alias).create(item="elsewhere")
        shop.sql("SELECT fail('40001')")

    with pytest.raises(OperationalError):
        place()
    assert items(direct) == ["elsewhere"]


def test_our_statements_are_not_logged_or_wrapped(shop, relay):
    seen, fault = [], relay.drop_reply_to("COMMIT")

    def wrapper(execute, sql, *args):
        seen.append(sql)
        return execute(sql, *args)

    with CaptureQueriesContext(shop.connection) as log, shop.connection.execute_wrapper(wrapper):
        Order.objects.create(item="tea")
        shop.transactional_(lambda: list(Order.objects.all()))()
    assert [query["sql"].split()[0] for query in log] == ["INSERT", "BEGIN", "SELECT", "COMMIT"]
    assert (fault.times_fired, len(seen)) == (1, 2)


def test_a_replacement_keeps_settings_and_signals_but_never_drops_a_lock(shop, relay):
    def set_up(connection, **kwargs):
        connection.cursor().execute("SET lock_timeout = '7s'")

    connection_created.connect(set_up)
    try:
        with shop.connection.cursor() as cursor:
            cursor.execute("SET work_mem = %s", ["9MB"])
            relay.disconnect()
            cursor.execute("SELECT current_setting('work_mem'), current_setting('lock_timeout')")
            assert cursor.fetchall() == [("9MB", "7s")]
    finally:
        connection_created.disconnect(set_up)
    shop.sql("SELECT pg_advisory_lock(1)")
    relay.disconnect()
    for call in (Order.objects.count, shop.transactional_(Order.objects.count)):
        with pytest.raises(Error):
            call()
    shop.connection.close_if_unusable_or_obsolete()
    assert Order.objects.count() == 0


def test_iterator_and_round_trips(shop, relay):
    count = partial(round_trips, relay)
    assert count(lambda: Order.objects.create(item="tea")) == 2
    assert count(shop.transactional_(lambda: Order.objects.create(item="tea"))) == 2
    assert count(Order.objects.count) == 1
    relay.disconnect()
    assert len(list(Order.objects.iterator(chunk_size=5))) == 16


def test_commands_and_celery_tasks(shop, direct):
    from celery import Celery

    class Command(BaseCommand):
        @shop.transactional_
        def handle(self, *args, **options):
            Order.objects.create(item="command")
            conflict()

    @Celery(broker="memory://").task(bind=True)
    @shop.transactional_
    def task(self, item):
        Order.objects.create(item=item)
        conflict()

    conflict = conflicts(shop)
    call_command(Command())
    conflict = conflicts(shop)
    task.apply(["task"]).get()
    assert items(direct) == ["command", "task"]


@pytest.mark.parametrize("how", ["decorator", "every request"])
def test_a_view_reruns_with_its_upload(open_app, url, direct, how):
    app = open_app(url, rerun_requests=how == "every request")
    conflict = conflicts(app)

    def view(request):
        order = Order.objects.using(app.alias).create(item=request.FILES["file"].read().decode())
        conflict()
        return JsonResponse({"id": order.id})

    urls = types.ModuleType("urls")
    urls.urlpatterns = [path("", transactional(using=app.alias)(view))]
    with override_settings(ROOT_URLCONF=urls):
        answer = Client().post("/", {"file": SimpleUploadedFile("name", b"whole")}).json()
    assert direct.query("SELECT id, item FROM orders") == [(answer["id"], "whole")]


def test_checks_name_the_settings_that_defeat_us(open_app, url):
    app = open_app(url, ledger=False)
    app.connection.settings_dict.update(ATOMIC_REQUESTS=True, AUTOCOMMIT=False)
    assert [finding.id[-4:] for finding in check_databases()] == ["W002", "W003", "W005"]
    app.connection.settings_dict["RIDETHROUGH"] = {"POLICY": {"timeout": 0}}
    with pytest.raises(ImproperlyConfigured, match="timeout"):
        check_databases()


def test_manage_py(cluster, tmp_path, front_end):
    standby_first = ",".join(str(node.port) for node in reversed(cluster.nodes))
    extra = {"django-persistent": {"CONN_MAX_AGE": 60}, "django-pool": {"OPTIONS": {"pool": True}}}.get(
        front_end, {}
    )
    database = {"ENGINE": "ridethrough.django.postgresql", "NAME": "postgres", "USER": "postgres", **extra}
    database |= {"PASSWORD": cluster.password, "HOST": "127.0.0.1,127.0.0.1", "PORT": standby_first}
    (tmp_path / "project.py").write_text(
        f"SECRET_KEY = 'x'\nDATABASES = {{'default': {database!r}}}\n"
        "INSTALLED_APPS = ['django.contrib.auth', 'django.contrib.contenttypes']"
    )
    (tmp_path / "test_users.py").write_text("""
from django.contrib.auth.models import User
from django.test import TestCase, TransactionTestCase
from ridethrough.django import transactional
class Inside(TestCase):
    def test(self):
        transactional(isolation="serializable")(User.objects.create)(username="a")
class Outside(TransactionTestCase):
    test = Inside.test
""")

    def manage(*arguments):
        from ridethrough.lab.binaries import postgresql_bin

        environment = os.environ | {"PATH": f"{postgresql_bin()}:{os.environ['PATH']}"}
        command = [sys.executable, "-m", "django", *arguments[:1], "--settings=project", *arguments[1:]]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert "auth.0001_initial... OK" in manage("migrate")
    assert "class AuthUser" in (inspected := manage("inspectdb")) and "Slot" not in inspected
    assert manage("dbshell", "--", "-Atc", "SELECT pg_is_in_recovery()") == "f\n"
    assert "Found 2 test" in manage("test", "--noinput", "--parallel=2")


def test_a_queryset_argument_is_queried_again(shop, direct):
    @transactional(using=shop.alias, isolation="serializable")
    def raise_balances(accounts):
        for account in accounts:
            if others:
                direct.query(others.pop())
            Account.objects.filter(pk=account.pk).update(balance=account.balance + 1)

    others = ["UPDATE accounts SET balance = 500"]
    raise_balances(Account.objects.all())
    assert direct.query("SELECT balance FROM accounts") == [(501,), (501,)]


def test_a_body_that_closes_its_connection_does_not_return(shop, direct):
    with pytest.raises(UsageError, match="closed"):
        shop.transactional_(lambda: (Order.objects.create(item="no"), shop.connection.close()))()
    assert Order.objects.count() == 0
