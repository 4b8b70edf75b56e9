"""Keys and batches' progress in plain SQL, for databases where the ledger has no functions.

Each row carries the random `turn` of the statement that last took it, which is how that statement's
sender learns that it won. Every value is hex or a number, so no user's text is ever part of the SQL.
"""

import os

from ridethrough.dialects.base import Command, Commands
from ridethrough.dialects.plain import PlainDialect

OUR_TABLES = {f"ridethrough_{name}" for name in ("ledger", "slot", "request", "batch")}
"""They lie among the user's, so frameworks must be kept from listing, flushing or dropping them."""


def command(name: str, *statements: str, answers: bool = False, tidy_up: str = "") -> Command:
    """Several statements as one command, whose row is the last one's."""
    return Command(
        name, ";\n".join(filter(None, statements)).encode(), answers=answers, tidy_up=tidy_up.encode()
    )


class KeyTables(PlainDialect):
    NOW: str
    """The server's time in milliseconds."""
    OWNER: str
    """Whose keys these are, once `before_key` has run."""
    KEEP_EXISTING: str
    """Ends an INSERT that leaves an existing row as it is, locked."""
    LATEST: str
    """Ends a SELECT that sees past the transaction's snapshot."""

    def table(self, name: str) -> str:
        return f"ridethrough_{name}"

    def before_key(self) -> list[str]:
        raise NotImplementedError

    def require(self, condition: str, otherwise: str) -> str:
        """A statement that fails unless the condition is true."""
        raise NotImplementedError

    def without_waiting(self) -> tuple[str, str]:
        """What makes the next statement give up on a lock, and what ends that."""
        return "", ""

    def claim(self, place: tuple[str, str], fingerprint: str, seconds: float, wait: bool) -> Command:
        table, turn, row = self.table("request"), _turn(), _row(self.OWNER, place)
        expires = f"{self.NOW} + {round(seconds * 1000)}"
        hurry, relax = ("", "") if wait else self.without_waiting()
        return command(
            "claim",
            *self.before_key(),
            hurry,
            f"INSERT INTO {table} VALUES ({self.OWNER}, x'{place[0]}', x'{place[1]}', x'{fingerprint}', "
            f"NULL, {expires}, {turn}) {self.KEEP_EXISTING}",
            relax,
            f"UPDATE {table} SET fingerprint = x'{fingerprint}', result = NULL, turn = {turn}, "
            f"expires = {expires} WHERE {row} AND expires <= {self.NOW}",
            f"SELECT CASE WHEN turn = {turn} THEN 'new' WHEN fingerprint <> x'{fingerprint}' THEN 'mismatch' "
            f"WHEN result IS NULL THEN 'busy' ELSE 'replay' END, "
            f"HEX(CASE WHEN turn = {turn} THEN owner ELSE result END) FROM {table} WHERE {row} {self.LATEST}",
            answers=True,
            tidy_up=relax,
        )

    def complete(self, owner: str, place: tuple[str, str], result: bytes) -> Command:
        table, row = self.table("request"), _row(f"x'{owner}'", place)
        return command(
            "complete",
            self.require(
                f"EXISTS (SELECT 1 FROM {table} WHERE {row} AND result IS NULL)",
                "the function rolled back the claim on its key",
            ),
            f"UPDATE {table} SET result = x'{result.hex()}' WHERE {row}",
        )

    def advance(
        self, place: tuple[str, str], move: tuple[int, str, int, str], seconds: float | None
    ) -> Command:
        table, turn, row = self.table("batch"), _turn(), _row(self.OWNER, place)
        start, before, end, after = move
        # An unfinished batch never expires: a runner that found no row would start again from the first item.
        expires = f"{self.NOW} + {round(seconds * 1000)}" if seconds else "NULL"
        begin_again = (
            f"UPDATE {table} SET done = 0, digest = x'{before}', expires = NULL "
            f"WHERE {row} AND expires <= {self.NOW}"
        )
        return command(
            "advance",
            *self.before_key(),
            f"INSERT INTO {table} VALUES ({self.OWNER}, x'{place[0]}', x'{place[1]}', 0, x'{before}', "
            f"NULL, x'') {self.KEEP_EXISTING}",
            "" if start else begin_again,
            f"UPDATE {table} SET done = {end}, digest = x'{after}', expires = {expires}, turn = {turn} "
            f"WHERE {row} AND done = {start} AND digest = x'{before}' AND expires IS NULL "
            "AND LENGTH(turn) = 0",
            f"SELECT CASE WHEN turn = {turn} THEN 't' WHEN LENGTH(turn) = 0 THEN 'f' ELSE 'half' END, "
            "done, LOWER(HEX(digest)), "
            f"CASE WHEN expires IS NULL THEN 'f' ELSE 't' END FROM {table} WHERE {row} {self.LATEST}",
            answers=True,
        )

    def after_chunk(self, place: tuple[str, str]) -> Commands:
        return [
            command(
                "after_chunk", f"UPDATE {self.table('batch')} SET turn = x'' WHERE {_row(self.OWNER, place)}"
            )
        ]


def _turn() -> str:
    return f"x'{os.urandom(12).hex()}'"


def _row(owner: str, place: tuple[str, str]) -> str:
    return f"owner = {owner} AND scope = x'{place[0]}' AND name = x'{place[1]}'"
