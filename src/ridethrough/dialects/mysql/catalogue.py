"""Which names stand for a stored function, or lead to a table that does not roll back."""

import json
from collections.abc import Mapping

from ridethrough.dialects.base import Ask, Command, Effect
from ridethrough.dialects.mysql.text import CALLED, names_in

# A kind, the catalogue's table, its columns for schema, name and definition, and a condition.
_SOURCES = [
    (
        "lasts",
        "tables",
        ("table_schema", "table_name", "''"),
        "table_type = 'BASE TABLE' AND engine NOT IN "
        "(SELECT engine FROM information_schema.engines WHERE transactions = 'YES')",
    ),
    ("view", "views", ("table_schema", "table_name", "view_definition"), "TRUE"),
    (
        "function",
        "routines",
        ("routine_schema", "routine_name", "routine_definition"),
        "routine_type = 'FUNCTION'",
    ),
    (
        "runs",
        "routines",
        ("routine_schema", "routine_name", "routine_definition"),
        "routine_type <> 'FUNCTION'",
    ),
    ("runs", "triggers", ("event_object_schema", "event_object_table", "action_statement"), "TRUE"),
]


async def effects(ask: Ask, names: frozenset[str]) -> Mapping[str, Effect]:
    """Names are compared in lower case, which can only find too much."""
    own: dict[str, Effect] = {}
    leads_to: list[tuple[str, set[str], Effect]] = []
    asked, new = set(names), set(names)
    while new:
        found, new = json.loads((await ask(_question(new)))[0] or "[]"), set()
        for kind, name, definition in found:
            inside = names_in(definition or "")
            may_write = kind == "function" or (kind == "view" and not definition)  # hidden: it may call one
            # A canary that is rolled back cannot show the commit that follows.
            words = {each.lower() for each in inside}
            lasts = kind == "lasts" or ("rollback" in words and bool({"commit", "transaction"} & words))
            effect = Effect.LASTS if lasts else Effect.WRITES if may_write else Effect.NONE
            # Reading a table runs none of its triggers.
            passes_on = Effect.LASTS | Effect.WRITES if kind == "view" else Effect.LASTS
            for spelled in [name.lower() + CALLED, *[name.lower()] * (kind != "function")]:
                own[spelled] = own.get(spelled, Effect.NONE) | effect
                leads_to.append((spelled, words, passes_on))
            new |= inside - asked
        asked |= new
    for _ in leads_to:
        before = dict(own)
        for name, inner, passes_on in leads_to:
            for each in inner & own.keys():
                own[name] |= own[each] & passes_on
        if own == before:
            break
    return {name: own[name.lower()] for name in names if name.lower() in own}


def _question(names: set[str]) -> Command:
    bare = {name.removesuffix(CALLED) for name in names if max(name) <= "\uffff"}
    spellings = bare | {name.lower() for name in bare}
    listed = ", ".join(f"_utf8mb4 x'{name.encode().hex()}'" for name in spellings) or "''"
    parts = [
        f"SELECT '{kind}' AS kind, CONVERT({name} USING utf8mb4) AS name, "
        f"CONVERT({body} USING utf8mb4) AS inside FROM information_schema.{table} "
        f"WHERE {schema} IN (DATABASE(), {listed}) AND {name} IN ({listed}) AND {condition}"
        for kind, table, (schema, name, body), condition in _SOURCES
    ]
    sql = f"SELECT JSON_ARRAYAGG(JSON_ARRAY(kind, name, inside)) FROM ({' UNION ALL '.join(parts)}) AS found"
    return Command("effects", sql.encode())
