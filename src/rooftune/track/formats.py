"""One table for the terminal, Markdown and CSV. Users' text stays text in each."""

import csv
import io
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from rooftune.measure.stats import Ratio
from rooftune.measure.table import duration, plain_table
from rooftune.track.verdicts import FASTER, FIXED, NOISY, SLOWER, WRONG

TONES = {FASTER: "green", FIXED: "green", SLOWER: "red", WRONG: "red", NOISY: "yellow"}


def shift(time: Ratio) -> str:
    value, low, high = (100 * (x - 1) for x in time)
    return f"{value:+.1f}% [{low:+.1f}, {high:+.1f}]"


def factor(value: float) -> str:
    """With a third decimal where two would hide which side is ahead."""
    return f"{value:.{3 if abs(value - 1) < 0.015 else 2}f}x"


_AS_TEXT: dict[str, Callable[[Any], str]] = {
    "name": str,
    "verdict": str,
    "count": str,
    "seconds": duration,
    "ratio": str,
    "factor": factor,
    "shift": shift,
    "error": lambda error: f"{error:.1e}" if math.isfinite(error) else "",
    "share": "{:.0%}".format,
}
_WORDS, _INTERVALS = ("name", "verdict"), ("ratio", "shift")


@dataclass
class Sheet:
    columns: list[tuple[str, str]]
    """Each one's heading and kind. A cell of the kind "name" holds users' text."""
    rows: list[Sequence[Any]]
    title: str = ""
    notes: list[str] = field(default_factory=list)

    def cells(self) -> list[list[tuple[str, str]]]:
        """Each cell's text and kind."""
        kinds = [kind for _, kind in self.columns]
        return [
            [("" if x is None else _AS_TEXT[kind](x), kind) for x, kind in zip(row, kinds, strict=True)]
            for row in self.rows
        ]

    def __rich__(self) -> RenderableType:
        rows = ([Text(text, TONES.get(text, "") * (kind == "verdict")) for text, kind in row] for row in self.cells())
        table = plain_table([heading for heading, _ in self.columns], rows)
        for column, (_, kind) in zip(table.columns, self.columns, strict=True):
            column.justify = "left" if kind in _WORDS else "right"
        return Group(Text(self.title), table, *map(Text, self.notes))


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_<>\[\]|#~&$]|^[-+=]", r"\\\g<0>", " ".join(text.split())).replace("@", "@<!---->")


def _code(text: str) -> str:
    """A code span: neither markup, nor a mention, nor an emoji's name."""
    text = " ".join(text.split()).replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return text and (f"{fence} {text} {fence}" if "`" in text else f"`{text}`")


def markdown(sheet: Sheet) -> str:
    def cell(text: str, kind: str) -> str:
        return (
            _code(text) if kind == "name" else f"**{text}**" if kind == "verdict" and TONES.get(text) == "red" else text
        )

    rows = [[_escaped(heading) for heading, _ in sheet.columns], *([cell(*x) for x in row] for row in sheet.cells())]
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    rule = "|" + "".join("---|" if kind in _WORDS else "--:|" for _, kind in sheet.columns)
    notes = "\n".join(f"- {_escaped(note)}" for note in sheet.notes)
    return "\n\n".join(filter(None, (_escaped(sheet.title), "\n".join([header, rule, *body]), notes))) + "\n"


def _inert(value: Any) -> Any:
    """A spreadsheet would take such text for a formula."""
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[-=+@]|[\t\r]", value) else value


def as_csv(sheet: Sheet) -> str:
    """Plain numbers: times in seconds, and each ratio followed by the ends of its interval."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    headings = (
        [heading, f"{heading} low", f"{heading} high"]
        if kind in _INTERVALS
        else [f"{heading} (s)" if kind == "seconds" else heading]
        for heading, kind in sheet.columns
    )
    writer.writerow(_inert(heading) for group in headings for heading in group)
    for row in sheet.rows:
        groups = (
            (x or [None] * 3) if kind in _INTERVALS else [x] for x, (_, kind) in zip(row, sheet.columns, strict=True)
        )
        writer.writerow(_inert(value) for group in groups for value in group)
    return text.getvalue()
