"""One self-contained HTML page from any number of records."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2

from rooftune.core.arrays import dtype_name
from rooftune.measure.provenance import device_name
from rooftune.measure.record import Record, Run
from rooftune.measure.result import Result, grouped, mean_and_worst
from rooftune.measure.table import duration
from rooftune.track import charts, sheets
from rooftune.track.formats import TONES, factor

KINDS = sheets.KINDS | {"tune": list[charts.Search]}


@dataclass
class Card:
    """The runs on one GPU model under one protocol. Figures from others are never mixed with them."""

    name: str
    runs: list[Run] = field(default_factory=list)

    @property
    def results(self) -> list[Result]:
        """Each case's latest result."""
        return list({x.name: x for run in sorted(self.runs, key=lambda run: run.date) for x in run.results}.values())


def cards(runs: Sequence[Run]) -> list[Card]:
    found: dict[tuple[str, str], Card] = {}
    for run in runs:
        name = device_name(run.machine)
        found.setdefault((name, str(sorted(run.protocol.items()))), Card(name)).runs.append(run)
    return list(found.values())


def _by_precision(results: Sequence[Result]) -> dict[str, list[Result]]:
    found: dict[str, list[Result]] = {}
    for x in results:
        if x.seconds and x.cost and x.cost.bytes and x.roof and x.roof.bandwidth:
            name = dtype_name(x.cost.dtype)
            name = name if x.cost.slowdown == 1 else f"Wider numbers, as {x.cost.slowdown:g} {name} products"
            found.setdefault(name if x.cost.flops and x.roof.rate else "Memory alone", []).append(x)
    return found


def _place(ratio: float, scale: tuple[float, float]) -> float:
    """In percent along a logarithmic axis."""
    low, high = scale
    return round(100 * math.log(min(max(ratio, low), high) / low) / math.log(high / low), 2)


def _scale(results: Sequence[Result]) -> tuple[float, float]:
    ratios = [x.ratio.value for x in results if x.ratio]
    return min([0.8, *ratios]) / 1.1, max([1.25, *ratios]) * 1.1


def page(records: Sequence[tuple[str, Record]], title: str) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"duration": duration, "factor": factor, "place": _place}
    template = environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
    of = {kind: [record for command, record in records if command == kind] for kind in KINDS}
    return template.render(
        title=title,
        cards=cards(of["bench"]),
        comparisons=[sheets.sheet_of(*pair) for pair in records if pair[0] in ("compare", "bisect")],
        histories=[(x, list(dict.fromkeys(y.name for step in x.results for y in step.results))) for x in of["history"]],
        searches=[(record, search) for record in of["tune"] for search in record.results if search.right],
        records=records,
        charts=charts,
        sheets=sheets,
        tones=TONES,
        grouped=grouped,
        mean_and_worst=mean_and_worst,
        by_precision=_by_precision,
        scale_of=_scale,
        worst_first=lambda results: sorted(results, key=lambda x: (x.ok, x.ratio or (math.inf,))),
    )
