"""Everything that goes out on one connection, and the state of the transaction that follows from it.

The driver's cursors send through the connection's `query`, which the link routes here. So our own
commands can travel in the same string as a user's statement, and its cursor still finds only its own result.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

from ridethrough.dialects.base import Command, Fault
from ridethrough.dialects.mysql import errors
from ridethrough.dialects.mysql.dialect import COMMIT, begin
from ridethrough.dialects.mysql.text import Course, read_course
from ridethrough.drivers.dbapi.statement import Fetched
from ridethrough.drivers.mysql.private import MULTI_STATEMENTS, adapter_for
from ridethrough.engine.ports import Status
from ridethrough.runtime.tether import Tether
from ridethrough.transient import diagnose

_JOIN = b";\n"
_BEGIN = begin(None, None)
_AUTOCOMMIT = Command("autocommit", b"SET autocommit = 1")
_NO_AUTOCOMMIT = Command("no_autocommit", b"SET autocommit = 0")
_TURN_AUTOCOMMIT_OFF = ("no_autocommit", "canary")
_IN_TRANSACTION = 1568
_BEFORE_BEGINNING = (1054, 1064, 1142, 1146, 1792)
"""Refusals that leave a SET TRANSACTION for the next statement."""
_LIMITS = Command("limits", b"SELECT @@max_allowed_packet, @@innodb_rollback_on_timeout")


def ready_to_join(sql: bytes) -> bytes:
    return sql.rstrip(b"; \t\r\n") + b"\n"  # it may end in a comment


class Wire:
    def __init__(self, connection: Any) -> None:
        self.driver = driver = adapter_for(connection)
        self.tether = Tether(driver.socket)
        self.tether.keep_alive()
        self.failure: Exception | None = None
        """The server has rolled back, so what is sent next would be committed without what came before."""
        self.commands_error: Exception | None = None
        """The latest that was a command's, and not a statement's."""
        self.last_sql = b""
        self.insert_id = 0
        self.shaping: list[bytes] = []
        """The program's SET TRANSACTION in autocommit. A query of ours may use it up, so it is sent again."""
        self.in_block = False
        """A framework wants a transaction, and leaves it to us to begin one."""
        self.is_open = self.has_locks = self.has_streamed = False
        self._owes_autocommit = self.has_written = False
        self._owed_begin: Command | None = None
        self._autocommit, self._borrows_autocommit = True, False
        self._wants_several = self._takes_several = bool(connection.client_flag & MULTI_STATEMENTS)
        self._largest, self._timeout_rolls_back = 0, False

    @property
    def status(self) -> Status:
        if self.failure:
            return Status.FAILED
        return Status.OPEN if self.is_open or self.has_locks else Status.IDLE

    @property
    def autocommit(self) -> bool:
        if not self.tether.is_cut:  # mysqlclient's cannot be asked once it is closed
            self._autocommit = self._owes_autocommit or bool(self.driver.connection.get_autocommit())
        return self._autocommit

    def note_autocommit(self, is_on: bool) -> None:
        """Before the driver sets it."""
        if is_on and not self.autocommit:  # that commits
            self.is_open = False
        self._owes_autocommit, self.shaping = False, self.shaping if is_on else []

    def lost_error(self) -> Exception:
        error: Exception = self.driver.errors.OperationalError(2013, "the connection is lost")
        return error

    async def send_commands(self, commands: Sequence[Command], results: list[Any]) -> None:
        """Adds a result for each that succeeds."""
        if commands[0].name == "rollback":
            await self._drop_results()
        await self._get_ready(undoes=commands[0].name in ("rollback", "rollback_to"))
        own, skips_begin = self._owed(commands), _BEGIN in commands and self._begins_by_itself
        if sent := [each for each in (*own, *commands) if not (skips_begin and each == _BEGIN)]:
            await self._write(_JOIN.join(each.sql for each in sent), several=True, first=sent[0])
        is_first = True
        for index, command in enumerate((*own, *commands)):
            result = None
            if not (skips_begin and command == _BEGIN):
                result, is_first = await self._read(command, is_first), False
            self._note_done(command, result)
            if index >= len(own):
                results.append(result)
        await self.drain()  # a replayed setting may have been several

    async def send_statement(
        self,
        sql: bytes,
        course: Course,
        before: Sequence[Command],
        after: Sequence[Command],
        unbuffered: bool,
    ) -> Any:
        """What the driver's `query` does. The results of `after` are left for `read_commands`."""
        await self._get_ready(course.text.undoes)
        before = self._leading(course, before)
        # Only the server's own reading can be trusted to refuse a second statement.
        if before and (not course.is_one or len(sql) > self._largest // 2):
            await self.send_commands(before, [])
            before = []
        if sql != b"SHOW WARNINGS":  # aiomysql sends this by itself
            self.last_sql = sql
        if after:
            sql = _JOIN.join([ready_to_join(sql), *(each.sql for each in after)])
        if before:
            await self._write(
                _JOIN.join([*(each.sql for each in before), sql]), several=True, first=before[0]
            )
            await self.read_commands(before, is_first=True)
        if not (self.is_open or course.only_sets or course.text.commits):
            self.is_open = self._begins_by_itself
        self.has_streamed |= unbuffered
        try:
            if before:
                await self.driver.next_result(unbuffered)
            else:
                several = True if after else None if course.is_one else self._wants_several
                await self._write(sql, several, None, unbuffered)
        except Exception as error:
            failure = self.failure
            self.note_error(error)
            if not (course.only_sets or self.tether.is_cut or errors.number(error) in _BEFORE_BEGINNING):
                self.shaping = []
            if course.declines_to_wait and errors.number(error) == errors.LOCK_TIMEOUT:
                diagnose(error, None)
            if failure and not self.tether.is_cut:
                raise failure from None  # the savepoint went with the transaction
            raise
        self._follow(course)
        self._note_shaping(course, sql)
        return self.driver.affected_rows()

    def _leading(self, course: Course, given: Sequence[Command]) -> list[Command]:
        """The commands that must go in front of a statement."""
        text, before = course.text, list(given)
        if self.in_block and not (self.is_open or before or text.controls_transaction or text.commits):
            before = [_BEGIN]
        if self.is_open and (text.commits or course.locks_tables):  # now it has, whatever the statement does
            before.append(COMMIT)
        if course.locks_tables and self.in_block:  # START TRANSACTION would release the locks
            before.append(_NO_AUTOCOMMIT)
        if (
            course.only_sets
            and not text.controls_transaction
            and [each.name for each in before] in ([], ["begin"])
        ):
            if before:
                self.is_open, self._owed_begin = True, before[0]
            if self._owed_begin:
                return []
        before = [*self._owed(before, with_statement=not course.only_sets), *before]
        if _BEGIN in before and self._begins_by_itself:
            self.is_open = True
            before.remove(_BEGIN)
        return before

    def _follow(self, course: Course) -> None:
        self.failure = None
        if course.leaves_open is not None:
            self.is_open, self._owed_begin = course.leaves_open, None
        if course.locks_tables is not None:
            self.is_open &= (
                course.leaves_open or course.locks_tables or not self.has_locks
            )  # unlocking commits
            self.has_locks = course.locks_tables
        if course.text.writes and not course.uses_no_table:
            self.has_written = self.is_open
            self.insert_id = self.driver.insert_id() or self.insert_id

    def _note_shaping(self, course: Course, sql: bytes) -> None:
        if course.shapes_next and course.is_one and self.autocommit and not self.is_open:
            self.shaping = [*(each for each in self.shaping if each != sql), sql]
        elif course.text.controls_transaction or not (course.only_sets or course.uses_no_table):
            self.shaping = []

    async def _get_ready(self, undoes: bool) -> None:
        self._require_usable(undoes)
        await self.drain()
        has_streamed, self.has_streamed = self.has_streamed, False
        if has_streamed and self.has_written and self.is_open and not await self._is_still_open():
            # An error among unbuffered rows passes us by, and a cursor that is closed swallows it.
            self.failure = self.driver.errors.OperationalError(
                1213, "Deadlock found, or another error undid the transaction while rows were being read"
            )
            self._require_usable(undoes)

    async def _is_still_open(self) -> bool:
        """MySQL has no variable for this, but refuses to change a transaction that has begun."""
        try:
            await self.driver.call("query", b"SET TRANSACTION READ WRITE")
        except Exception as error:
            self.note_error(error)
            if errors.number(error) == _IN_TRANSACTION:
                return True
            raise
        return False

    async def read_commands(self, commands: Sequence[Command], is_first: bool = False) -> None:
        for command in commands:
            self._note_done(command, await self._read(command, is_first))
            is_first = False

    async def drain(self) -> None:
        """Read what is left of the last statement's results, since an error may be among them."""
        driver = self.driver
        try:
            while await driver.next_result():
                driver.skip_result()
        except Exception as error:
            self.note_error(error)
            self.failure = self.failure or (error if self.is_open else None)
            raise

    def note_error(self, error: Exception) -> None:
        code = errors.number(error)
        is_clients = code is not None and 2000 <= code < 3000 and code != 2014
        if code in errors.MAYBE_APPLIED or is_clients or self.driver.socket() is None:
            self.tether.cut()
        elif self.is_open and not self.failure:
            timed_out = code == errors.LOCK_TIMEOUT and self._timeout_rolls_back
            if code in errors.ROLLS_BACK or timed_out or errors.fault(error) is Fault.READ_ONLY:
                self.failure = error

    def _require_usable(self, undoes: bool) -> None:
        if self.tether.is_cut:
            raise self.lost_error()
        if self.failure and not undoes:
            raise self.failure

    async def _drop_results(self) -> None:
        self.has_streamed = False
        with contextlib.suppress(self.driver.errors.Error):
            if not self.tether.is_cut:
                await self.drain()

    def _owed(self, coming: Sequence[Command], with_statement: bool = False) -> list[Command]:
        owed = [] if self._largest else [_LIMITS]
        if self._owes_autocommit and not (self.is_open or self.has_locks):
            owed.append(_AUTOCOMMIT)
        if self.shaping and (self._owed_begin or self._is_about_to_begin(coming, with_statement)):
            owed += [Command("shaping", ready_to_join(sql)) for sql in self.shaping]
        if self._owed_begin:
            owed, self._owed_begin = [*owed, self._owed_begin], None
        for each in coming:
            self._borrows_autocommit |= each.name in _TURN_AUTOCOMMIT_OFF and self.autocommit
        return owed

    def _is_about_to_begin(self, coming: Sequence[Command], with_statement: bool) -> bool:
        return not self.is_open and (with_statement or any(each.name == "begin" for each in coming))

    @property
    def _begins_by_itself(self) -> bool:
        return not self.autocommit or (self.has_locks and self._owes_autocommit)

    async def _write(
        self, sql: bytes, several: bool | None, first: Command | None, unbuffered: bool = False
    ) -> None:
        """Send, and read the first result. `several` allows or forbids more statements than one."""
        driver = self.driver
        if self._largest and len(sql) >= self._largest:
            error = driver.errors.OperationalError(
                errors.TOO_LARGE,
                f"The statement takes {len(sql):,} bytes, and the server's max_allowed_packet is "
                f"{self._largest:,}. It was not sent. Send less at once, or raise that setting.",
            )
            if first:
                await self._note_failed(first, error)
            raise error
        try:
            if several is not None and several != self._takes_several:
                await driver.allow_several_statements(several)
                self._takes_several = several
            await (driver.call("query", sql, unbuffered=True) if unbuffered else driver.call("query", sql))
        except Exception as error:
            if first:
                await self._note_failed(first, error)
            raise

    async def _read(self, command: Command, is_first: bool) -> Fetched | None:
        """A command's row is its last statement's."""
        result, driver = None, self.driver
        try:
            for number in range(command.sql.count(_JOIN) + 1):
                if (number or not is_first) and not await driver.next_result():
                    # A comment that was left open has swallowed it.
                    raise driver.errors.ProgrammingError(1064, "The statement ends inside a comment.")
                result = driver.take_result()
        except Exception as error:
            await self._note_failed(command, error)
            raise
        if command.named and result and result.rows:
            pairs = zip((column[0] for column in result.description), result.rows[0], strict=True)
            return result._replace(rows=[[each for pair in pairs for each in pair]])
        return result

    def _note_done(self, command: Command, result: Fetched | None) -> None:
        match command.name:
            case "begin":
                self.is_open, self.shaping = True, [] if self.in_block else self.shaping
            case "restore":
                self._note_shaping(read_course(command.sql), command.sql)
            case "commit" | "rollback":
                self.is_open, self.has_written, self.failure = False, False, None
                self.shaping = [] if command == COMMIT else self.shaping
            case "queued" | "claim" | "advance":
                self.has_written = True
            case "rollback_to":
                self.failure = None
            case "canary" | "no_autocommit":
                self._owes_autocommit, self._borrows_autocommit = self._borrows_autocommit, False
            case "autocommit":
                self._owes_autocommit = False
            case "limits" if result:
                self._largest, self._timeout_rolls_back = int(result.rows[0][0]), bool(int(result.rows[0][1]))

    async def _note_failed(self, command: Command, error: Exception) -> None:
        earlier, self.commands_error = self.failure, error
        self.note_error(error)
        if self.tether.is_cut:
            return
        if command.name == "commit":
            self.failure = error if errors.confirms_rollback(error) else None
        elif command.name in ("begin", *_TURN_AUTOCOMMIT_OFF):
            self._note_done(command, None)
            self.failure = error
        elif self.is_open and not command.answers:  # what was to follow it has not run
            self.failure = self.failure or error
        if command.tidy_up:
            await self.driver.call("query", command.tidy_up)
            await self.drain()
        if earlier:
            raise earlier from None
