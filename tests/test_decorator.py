import asyncio
import inspect
import subprocess
import sys

import pytest
from support import INSERT, QUICK, items

from ridethrough import AsyncDatabase, Database, UsageError, deadline


def test_functions_and_methods(url, direct, relay):
    with Database(url) as db:

        @db.transactional
        def place(tx, item, *, policy="the caller's own"):
            return tx.fetch_value(INSERT, (f"{item} {policy}",))

        class Shop:
            @db.transactional(isolation="serializable")
            def sell(self, tx, item):
                return place(item, policy="none"), tx.fetch_value("SHOW transaction_isolation")

        fault = relay.drop_reply_to("COMMIT")
        assert Shop().sell("tea") == (1, "serializable")
    assert (fault.times_fired, items(direct)) == (1, ["tea none"])
    assert list(inspect.signature(place).parameters) == ["item", "policy"]
    assert list(inspect.signature(Shop().sell).parameters) == ["item"]


def test_a_body_that_would_run_after_its_transaction_is_refused(url):
    async def coroutine(tx):
        pass

    def generator(tx):
        yield

    with Database(url) as db:
        for misuse in (
            lambda: db.transactional(coroutine),
            lambda: db.run(generator),
            lambda: db.transactional(lambda: 1),
        ):
            with pytest.raises(UsageError):
                misuse()
        with pytest.raises(StopIteration):
            db.run(lambda tx: next(iter([])))


def test_async_functions_hooks_and_inherited_tasks(url, direct):
    db, hooks = AsyncDatabase(url), []

    async def alone():
        with db.independent():
            await db.execute(INSERT, ("independent",))

    async def hook():
        hooks.append(await db.fetch_value("SELECT count(*) FROM orders"))

    @db.transactional
    async def place(tx, done):
        async def afterwards():
            await done.wait()
            await db.execute(INSERT, ("afterwards",))

        with pytest.raises(UsageError, match="independent"):
            await asyncio.gather(db.execute(INSERT, ("no",)))
        await asyncio.create_task(alone())
        await asyncio.wait_for(tx.execute(INSERT, ("inside",)), 30)
        tx.on_commit(hook)
        return asyncio.create_task(afterwards())

    async def main():
        async with db:
            task = await place(done := asyncio.Event())
            done.set()
            await task

    asyncio.run(main())
    assert inspect.iscoroutinefunction(place)
    assert (items(direct), hooks) == (["independent", "inside", "afterwards"], [2])


def test_statements_gathered_on_one_transaction_take_turns(url, direct, relay):
    async def body(tx):
        return await asyncio.gather(*(tx.fetch_value(INSERT, (item,)) for item in "abc"))

    async def main():
        async with AsyncDatabase(url) as db:
            return await db.run(body)

    fault = relay.drop_reply_to("INSERT")
    ids = asyncio.run(main())
    assert fault.times_fired == 1
    assert direct.query("SELECT id, item FROM orders ORDER BY id") == list(zip(ids, "abc", strict=True))


def test_the_callers_signature_stays_typed(tmp_path):
    (tmp_path / "program.py").write_text("""
from ridethrough import AsyncDatabase, AsyncTransaction, Database, Transaction
db, adb = Database(), AsyncDatabase()
@db.transactional
def plain(tx: Transaction, n: int) -> str: return ""
@adb.transactional(isolation="serializable")
async def awaited(tx: AsyncTransaction, n: int) -> str: return ""
class Shop:
    @db.transactional(read_only=True)
    def method(self, tx: Transaction, n: int) -> str: return ""
reveal_type(plain.with_key("key"))
reveal_type(awaited.with_key("key"))
reveal_type(Shop().method.with_key("key"))
text: str = plain(n=1) + Shop().method(n=1)
plain("wrong")  # type: ignore[arg-type]
""")
    output = subprocess.check_output(
        [sys.executable, "-m", "mypy", "--strict", "program.py"], cwd=tmp_path, text=True
    )
    revealed = [
        line.split('"')[1].replace("builtins.", "") for line in output.splitlines() if "Revealed" in line
    ]
    assert revealed == [
        "def (n: int) -> str",
        "def (n: int) -> typing.Coroutine[Any, Any, str]",
        "def (n: int) -> str",
    ]


def run_async(url, body):
    async def main():
        async with AsyncDatabase(url, policy=QUICK) as db:
            try:
                return await db.run(body, db)
            finally:
                await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

    return asyncio.run(main())


@pytest.mark.parametrize("sibling_first", [False, True])
@pytest.mark.parametrize("sibling", ["statement", "savepoint", "hook"])
def test_one_tasks_savepoint_never_undoes_anothers_work(url, direct, sibling, sibling_first):
    async def failing(tx):
        async with tx.savepoint():
            await tx.execute(INSERT, ("undone",))
            raise KeyError

    async def other(tx):
        await tx.execute("SELECT 1")
        if sibling == "hook":
            tx.on_commit(print)
        elif sibling == "statement":
            await tx.execute(INSERT, ("kept",))
        else:
            async with tx.savepoint():
                await tx.execute(INSERT, ("kept",))

    async def body(tx, db):
        await asyncio.gather(*[failing(tx), other(tx)][:: -1 if sibling_first else 1], return_exceptions=True)

    with pytest.raises(UsageError, match="savepoint"):
        run_async(url, body)
    assert items(direct) == []


def test_a_task_from_an_attempt_that_rolled_back_cannot_write(url, direct):
    attempts_ended, tasks = asyncio.Event(), []

    async def audit(db):
        await attempts_ended.wait()
        await db.execute(INSERT, ("audit",))

    async def body(tx, db):
        tasks.append(asyncio.create_task(audit(db)))
        tx.on_commit(attempts_ended.set)
        await tx.execute("SELECT fail('40001') WHERE %s", (tx.attempt < 3,))

    run_async(url, body)
    assert items(direct) == ["audit"]
    assert [type(task.exception()) for task in tasks] == [UsageError, UsageError, type(None)]


def test_a_task_that_outlives_a_deadline_is_free_of_it(url):
    async def main():
        async with AsyncDatabase(url) as db:
            with deadline(0):
                task = asyncio.create_task(db.fetch_value("SELECT 1"))
            return await task

    assert asyncio.run(main()) == 1


def test_an_inner_calls_token_is_not_the_outer_calls(url, direct, relay):
    async def body(tx, db):
        await tx.execute(INSERT, ("outer",))
        fault, task = relay.hold_reply_to("COMMIT"), asyncio.current_task()
        waiting = asyncio.get_running_loop().run_in_executor(None, fault.wait)
        waiting.add_done_callback(lambda _: task.cancel())
        with db.independent():
            await db.execute(INSERT, ("inner",))

    with pytest.raises(asyncio.CancelledError, match="independent call") as raised:
        run_async(url, body)
    assert not hasattr(raised.value, "token") and items(direct) == ["inner"]
