"""Counting the transactions that one server has and another lacks."""

Gtids = dict[str, list[range]]
"""The numbers held, by where they count: a UUID (and tag) in MySQL, a domain in MariaDB."""


def parse(text: str) -> Gtids:
    """`uuid:1-5:8:tag:1-2,uuid:1` or `domain-server-number,...`. Overlaps are allowed."""
    found: Gtids = {}
    for entry in filter(None, map(str.strip, text.split(","))):
        if ":" not in entry:
            domain, _, last = entry.split("-")
            found.setdefault(domain, []).append(range(1, int(last) + 1))
            continue
        origin = uuid = entry.partition(":")[0]
        for part in entry.split(":")[1:]:
            if part[0].isdigit():
                first, _, last = part.partition("-")
                found.setdefault(origin, []).append(range(int(first), int(last or first) + 1))
            else:
                origin = f"{uuid}:{part}"
    return found


def missing(wanted: str, held: str) -> int:
    have = parse(held)
    return sum(
        _covered([*numbers, *have.get(origin, [])]) - _covered(have.get(origin, []))
        for origin, numbers in parse(wanted).items()
    )


def written_by(server: str, text: str) -> str:
    """Those that began on one server, named by its UUID in MySQL and its id in MariaDB."""
    entries = filter(None, map(str.strip, text.split(",")))
    return ",".join(
        each for each in entries if server == (each.split(":")[0] if ":" in each else each.split("-")[1])
    )


def _covered(ranges: list[range]) -> int:
    count = reached = 0
    for each in sorted(ranges, key=lambda each: each.start):
        count += max(0, each.stop - max(each.start, reached))
        reached = max(reached, each.stop)
    return count
