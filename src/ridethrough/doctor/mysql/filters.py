"""Whether a server's replication filters leave out any of one database."""

import re
from collections.abc import Mapping
from typing import Any


def like(pattern: str, name: str) -> bool:
    """As LIKE does, which wildcard filters and the databases in grants follow."""
    parts = re.findall(r"\\.|.", pattern, re.DOTALL)
    regex = "".join({"%": ".*", "_": "."}.get(part) or re.escape(part[-1]) for part in parts)
    return re.fullmatch(regex, name, re.DOTALL) is not None


def excluding(database: str, rules: Mapping[str, Any], prefix: str, folds_case: bool = False) -> str | None:
    """The rule that does, for quoting. `prefix` is binlog or replicate."""

    def listed(rule: str) -> list[str]:
        text = str(rules.get(f"{prefix}_{rule}") or "")
        return [each.strip() for each in (text.lower() if folds_case else text).split(",") if each.strip()]

    def tables(rule: str) -> list[str]:
        """What it names in this database."""
        pairs = (each.partition(".")[::2] for each in listed(rule))
        # The server compares wildcard rules without regard to case.
        return [t for db, t in pairs if (like(db.lower(), name.lower()) if "wild" in rule else db == name)]

    name = database.lower() if folds_case else database
    has_all = "%" in tables("wild_do_table")  # which is tried before wild_ignore_table
    # MySQL shows (from,to), and MariaDB from->to.
    renamed = [each.lstrip("(").partition("->")[0] for each in listed("rewrite_db") if not each.endswith(")")]
    verdicts = {
        "do_db": listed("do_db") and name not in listed("do_db"),
        "ignore_db": not listed("do_db") and name in listed("ignore_db"),
        "ignore_table": tables("ignore_table"),
        "wild_ignore_table": not has_all and tables("wild_ignore_table"),
        "do_table": not has_all and listed("do_table"),
        "wild_do_table": not has_all and listed("wild_do_table"),
        "rewrite_db": name in renamed,
    }
    rule = next((f"{prefix}_{rule}" for rule, excludes in verdicts.items() if excludes), None)
    return rule and f"{rule} = {rules[rule]}"
