"""The commands that use the ledger. ledger.sql has the server's side."""

from collections.abc import Sequence
from importlib.resources import files

from ridethrough.dialects.base import Command, Commands, Orphan, Receipt, Server

__all__ = [
    "FIND_LEDGER",
    "LEDGER_FORMAT",
    "advance",
    "after_chunk",
    "claim",
    "complete",
    "counts",
    "evict",
    "hello",
    "install",
    "mark",
    "prune",
    "remove",
    "seal",
    "tidy",
]

LEDGER_FORMAT = 1

FIND_LEDGER = Command(
    "find_ledger",
    b"SELECT count(*) > 0 FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_namespace s ON s.oid = p.pronamespace "
    b"WHERE p.proname = 'hello' AND s.nspname = 'ridethrough'",
)

# Spelled unlike a caller's BEGIN and COMMIT, so that a server log or a fault relay can tell them apart.
_BEGIN = Command("begin", b"start transaction isolation level read committed")
_END = Command("commit", b"end")


def _set_local(setting: str, value: str) -> Command:
    return Command("set_local", f"SET LOCAL {setting} = {value}".encode())


def _array(items: Sequence[str]) -> tuple[bytes]:
    return (("{" + ",".join(items) + "}").encode(),)


def _fields(receipt: Receipt) -> tuple[bytes, ...]:
    return (receipt.slot.encode(), receipt.ledger.encode(), b"%d" % receipt.timeline)


def hello(server: Server) -> Command:
    return Command("hello", b"SELECT ledger, format, now_ms FROM ridethrough.hello()")


def install(subscribers_ready: bool = False) -> list[Command]:
    return [
        _BEGIN,
        _set_local("search_path", "pg_catalog, pg_temp"),
        _set_local("lock_timeout", "'10s'"),
        *([_set_local("ridethrough.subscribers_ready", "on")] if subscribers_ready else []),
        Command("install", files(__package__).joinpath("ledger.sql").read_bytes().strip()),
        _END,
    ]


def remove() -> list[Command]:
    sql = files(__package__).joinpath("remove.sql").read_bytes().strip()
    return [_BEGIN, _set_local("lock_timeout", "'10s'"), Command("remove", sql), _END]


def mark(receipt: Receipt) -> Command:
    params = (*_fields(receipt), b"%d" % receipt.count)
    return Command("mark", b"SELECT ridethrough.mark($1, $2, $3, $4)", params, recurs=True)


def seal(receipt: Receipt) -> list[Command]:
    return [
        _BEGIN,
        Command("seal", b"SELECT ridethrough.seal($1, $2, $3)", _fields(receipt), answers=True),
        _END,
    ]


def evict(orphans: Sequence[Orphan]) -> Sequence[Commands]:
    # By tag, because behind a pooler a pid may be another client's by now. A backend that waits for
    # the standby is spared: ending it would show others a commit that the standby does not have.
    terminate = b"""SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity
WHERE right(application_name, 19) = ANY ($1::text[]) AND usename = session_user
  AND wait_event IS DISTINCT FROM 'SyncRep'"""
    tags = _array([orphan.tag for orphan in orphans])
    return [[_BEGIN, _set_local("role", "NONE"), Command("evict", terminate, tags), _END]]


def counts(slots: Sequence[str]) -> Command:
    return Command("counts", b"SELECT array_to_string(ridethrough.counts($1), ',', '')", _array(slots))


def tidy(retired: Sequence[str]) -> list[Command]:
    return [
        _BEGIN,
        _set_local("synchronous_commit", "off"),  # losing this work costs nothing, so no caller waits for it
        _set_local("lock_timeout", "'100ms'"),
        Command(
            "tidy",
            b"SELECT ridethrough.retire($1), ridethrough.purge(), ridethrough.expire()",
            _array(retired),
        ),
        _END,
    ]


def prune(keep_seconds: float, limit: int) -> list[Command]:
    # expire() returns nothing, and most roles may not read its tables, so the statistics do the counting.
    deleted = """pg_stat_get_xact_tuples_deleted('ridethrough.request'::regclass)
        + pg_stat_get_xact_tuples_deleted('ridethrough.batch'::regclass)"""
    sql = f"""SELECT slots, CASE WHEN counting THEN later - earlier END
FROM current_setting('track_counts') setting, CAST(setting AS boolean) counting, LATERAL (
    SELECT ridethrough.purge(make_interval(secs => {keep_seconds:f}), {limit:d}) AS slots,
           {deleted} AS earlier, ridethrough.expire(CASE WHEN counting THEN {limit:d} END),
           {deleted} AS later) pruned"""
    return [_BEGIN, Command("prune", sql.encode(), answers=True), _END]


# Every parameter of these is text, so that any driver can bind it.


def _texts(*values: object) -> tuple[bytes, ...]:
    return tuple(str(value).encode() for value in values)


def claim(place: tuple[str, str], fingerprint: str, seconds: float, wait: bool) -> Command:
    sql = b"""SELECT state, encode(result, 'hex') FROM ridethrough.claim(
    decode($1, 'hex'), decode($2, 'hex'), decode($3, 'hex'), $4::text::float8, $5::text::boolean)"""
    return Command("claim", sql, _texts(*place, fingerprint, seconds, wait), recurs=True, answers=True)


def complete(owner: str, place: tuple[str, str], result: bytes) -> Command:
    sql = b"""SELECT ridethrough.complete(
    decode($1, 'hex'), decode($2, 'hex'), decode($3, 'hex'), decode($4, 'hex'))"""
    return Command("complete", sql, _texts(owner, *place, result.hex()), recurs=True)


def after_chunk(place: tuple[str, str]) -> Commands:
    return ()


def advance(place: tuple[str, str], move: tuple[int, str, int, str], seconds: float | None) -> Command:
    sql = b"""SELECT moved, done, encode(digest, 'hex'), finished FROM ridethrough.advance(
    decode($1, 'hex'), decode($2, 'hex'), $3::text::bigint, decode($4, 'hex'), $5::text::bigint,
    decode($6, 'hex'), nullif($7, '')::float8)"""
    return Command("advance", sql, _texts(*place, *move, seconds or ""), recurs=True, answers=True)
