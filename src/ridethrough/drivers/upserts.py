"""The end of an INSERT, as PostgreSQL and SQLite both spell it."""

from collections.abc import Callable, Sequence


def upsert_ending(
    quote: Callable[[str], str], columns: Sequence[str], conflict: Sequence[str], returning: Sequence[str]
) -> str:
    text = ""
    if conflict:
        # DO NOTHING would return no row for one that exists.
        changed = [name for name in columns if name not in conflict] or conflict[: bool(returning)]
        updates = ", ".join(f"{name} = excluded.{name}" for name in map(quote, changed))
        action = f"UPDATE SET {updates}" if updates else "NOTHING"
        text = f" ON CONFLICT ({', '.join(map(quote, conflict))}) DO {action}"
    return text + (f" RETURNING {', '.join(map(quote, returning))}" if returning else "")
