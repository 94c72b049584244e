"""Speed tables in Markdown pages, kept true to run records. A page marks each table's place:

    <!-- rooftune summary "nufft type*" "+setpts + execute" -->
    <!-- /rooftune -->

`summary` gives a row to each group of cases, and `cases` to each case. Patterns select the cases by name, and each word
with a leading + adds the ratio of that part.
"""

import fnmatch
import re
import shlex
import statistics
import textwrap
from collections.abc import Sequence
from typing import Any

from rooftune.core.loading import UsageError
from rooftune.measure.result import Result, grouped, mean_and_worst
from rooftune.track.formats import Sheet, markdown
from rooftune.track.verdicts import WRONG

_OPENING = re.compile(r"\ufeff?([ \t]*)<!--\s*rooftune\s+(summary|cases)\b(.*?)-->\s*")
_CLOSING = "<!-- /rooftune -->"
_FENCE = re.compile(r"\s*(`{3,}(?=[^`]*$)|~{3,})")


def _summary(results: list[Result], parts: list[str]) -> Sheet:
    columns = [("Cases", "name"), ("Number", "count"), ("Peer", "name"), ("Mean", "factor"), ("Worst", "factor")]
    columns += [(f"{part}: {what}", "factor") for part in parts for what in ("mean", "worst")]
    rows: list[Sequence[Any]] = []
    # Each ratio is to its own case's fastest peer. The one named is that of most cases.
    for group, members in grouped(results).items():
        peers = statistics.multimode(peer for x in members for peer in x.peers[:1])
        figures = (figure for part in ("", *parts) for figure in mean_and_worst(members, part) or (None, None))
        rows.append([group, len(members), ", ".join(sorted(peers)), *figures])
    return Sheet(columns, rows)


def _cases(results: list[Result], parts: list[str]) -> Sheet:
    peers = list(dict.fromkeys(name for x in results for name in x.ratios))
    one_op = len({x.op for x in results}) == 1
    columns = [("Case", "name"), ("Time", "seconds"), *((name, "factor") for name in peers + parts)]
    rows: list[Sequence[Any]] = []
    for x in results:
        ratios = [*map(x.ratios.get, peers), *map(x.best_ratio, parts)]
        rows.append([x.case if one_op else x.name, x.seconds, *(r and r.value for r in ratios)])
    return Sheet(columns, rows)


def _table(kind: str, words: list[str], results: Sequence[Result]) -> str:
    patterns, parts = [word for word in words if word[:1] != "+"], [word[1:] for word in words if word[:1] == "+"]
    chosen: dict[str, Result] = {}
    for pattern in patterns or ["*"]:
        matches = {x.name: x for x in results if fnmatch.fnmatchcase(x.name, pattern)}
        if not matches:
            raise ValueError(f"the records have no case that matches {pattern!r}")
        chosen |= matches
    for part in parts:
        if not any(part in x.items for x in chosen.values()):
            raise ValueError(f"none of these cases has the part {part!r}")
    for result in chosen.values():
        if not result.ok:
            raise ValueError(f"{result.name} is {WRONG} in the records, and has no speed")
    return markdown((_summary if kind == "summary" else _cases)(list(chosen.values()), parts))


def updated(page: str, results: Sequence[Result], name: str) -> str:
    """The page with its marked tables made anew. All else, its line endings included, stays as it is."""
    kept, opened, tables, fence = [], 0, 0, ""
    for number, line in enumerate(page.splitlines(keepends=True), 1):
        if fence:
            fence = "" if line.strip().startswith(fence) and not line.strip().strip(fence[0]) else fence
        elif found := _FENCE.match(line):
            fence = found[1]
        opening = None if fence else _OPENING.fullmatch(line)
        if opened and "".join(line.split()) == "".join(_CLOSING.split()):
            opened = 0
        elif opened and line.strip()[:1] not in ("", "|"):
            break  # not a table, and so not ours to replace
        if not opened:
            kept.append(line)
        if opening:
            try:
                table = textwrap.indent(_table(opening[2], shlex.split(opening[3]), results), opening[1])
            except ValueError as error:
                raise UsageError(f"{name}, line {number}: {error}") from None
            kept.append(f"\n{table}\n".replace("\n", "\r\n" if line.endswith("\r\n") else "\n"))
            opened, tables = number, tables + 1
    if opened:
        raise UsageError(f"{name}, line {opened}: this table needs {_CLOSING} after it")
    if not tables:
        raise UsageError(f"{name} marks no table; put <!-- rooftune summary --> and {_CLOSING} on lines of their own")
    return "".join(kept)
