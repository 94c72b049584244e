"""The report's charts, as SVG that takes its ink from the page and names each point on hover."""

import io
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from rooftune.core.declaration import Cost
from rooftune.measure.result import Result, grouped
from rooftune.measure.table import duration
from rooftune.track.formats import factor, shift
from rooftune.track.history import Step
from rooftune.track.sheets import marks
from rooftune.track.verdicts import FASTER, SLOWER

_INK, _GAIN, _LOSS = "#010203", "#12a37f", "#e5533d"
_SERIES = ("#3b82f6", "#f59e0b", "#12a37f", "#a855f7", "#ec4899", "#0ea5b7", "#84a10f", "#8b8f98")
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.12,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    **dict.fromkeys(
        ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color", "grid.color"), _INK
    ),
}
_SVG = "http://www.w3.org/2000/svg"
ElementTree.register_namespace("", _SVG)
ElementTree.register_namespace("xlink", "http://www.w3.org/1999/xlink")


@dataclass
class Trial:
    config: dict[str, Any]
    seconds: float
    fault: str | None = None


@dataclass
class Search:
    """As much of what `rooftune tune --json` writes as the landscape needs."""

    op: str
    problem: str
    config: dict[str, Any]
    default: dict[str, Any]
    trials: list[Trial]

    @property
    def right(self) -> list[Trial]:
        """The fastest first."""
        return sorted((x for x in self.trials if not x.fault and 0 < x.seconds < math.inf), key=lambda x: x.seconds)


class _Chart:
    def __init__(self, width: float, height: float) -> None:
        self.figure, self.tips = Figure((width, height)), dict[str, str]()

    def dot(self, axes: Any, x: float, y: float, tip: str, colour: str, **style: Any) -> None:
        name = f"point{len(self.tips)}"
        self.tips[name] = tip
        axes.plot(x, y, **{"marker": "o", "markersize": 5, "linestyle": "", **style}, color=colour, gid=name)

    def svg(self) -> Markup:
        text = io.StringIO()
        self.figure.savefig(
            text, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
        root = ElementTree.fromstring(text.getvalue())
        for element in list(root.iter()):
            if tip := self.tips.get(element.get("id", "")):
                ElementTree.SubElement(element, f"{{{_SVG}}}title").text = tip
                del element.attrib["id"]
            if style := element.get("style"):
                element.set("style", style.replace(_INK, "currentColor"))
        del root.attrib["width"], root.attrib["height"]
        return Markup(ElementTree.tostring(root, encoding="unicode"))


@contextmanager
def _chart(width: float, height: float) -> Iterator[_Chart]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text
        yield _Chart(width, height)


def _label(text: str, most: int = 28) -> str:
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if len(text) <= most else text[: most - 1] + "…"


def _plain_log(axis: Any, unit: str = "") -> None:
    low, high = axis.get_view_interval()
    axis.set_major_locator(
        LogLocator(subs=(1,) if high > 300 * low else (1, 2, 5) if high > 5 * low else (1, 1.1, 1.2, 1.5, 2, 3, 5, 7))
    )
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}{unit}"))
    axis.set_minor_formatter(NullFormatter())


def _cases_under_roof(
    chart: _Chart, results: Sequence[Result], place: Callable[[Cost], tuple[float, float]], unit: str
) -> Any:
    """`place` gives a case's position along the axis, and the work that the unit counts."""
    axes = chart.figure.subplots()
    for colour, (group, members) in zip(itertools.cycle(_SERIES), grouped(results).items()):
        axes.plot([], [], "o", markersize=5, color=colour, label=f" {_label(group)}")
        for x in members:
            assert x.cost and x.seconds
            position, work = place(x.cost)
            ours, ratio = work / x.seconds / 1e12, x.ratio
            tip = f"{x.name}: {ours:.3g} {unit}"
            if ratio:
                theirs, tip = ours / ratio.value, f"{tip}, {factor(ratio.value)} the peer"
                axes.plot([position] * 2, [theirs, ours], color=colour, alpha=0.45, linewidth=1)
                axes.plot(position, theirs, "_", color=colour, alpha=0.7, markersize=6)
            chart.dot(axes, position, ours, tip, colour, markersize=5 if len(members) < 30 else 3.5)
    axes.set(xscale="log", yscale="log", ylabel=unit)
    axes.legend(loc="lower right", handletextpad=0, labelspacing=0.3)
    return axes


def roofline(results: Sequence[Result]) -> Markup:
    """For timed results with a cost and a roof: all of one precision, or all without arithmetic."""
    roofs = [x.roof for x in results if x.roof]
    bandwidth, rate = max(x.bandwidth or 0 for x in roofs) / 1e12, max(x.rate or 0 for x in roofs) / 1e12
    with _chart(5.4, 3.9) as chart:
        if rate:
            axes = _cases_under_roof(chart, results, lambda cost: (cost.flops / cost.bytes, cost.flops), "TFLOP/s")
            positions = [*axes.dataLim.intervalx, rate / bandwidth]
            span = np.array([min(positions) / 3, rate / bandwidth, max(positions) * 3])
            roof, name, text = np.minimum(rate, bandwidth * span), "operations per byte", f"{rate:.3g} TFLOP/s, "
        else:
            axes = _cases_under_roof(chart, results, lambda cost: (cost.bytes / 1e6, cost.bytes), "TB/s")
            span = axes.dataLim.intervalx * [1 / 3, 3]
            roof, name, text = np.full(2, bandwidth), "the least MB to move", ""
        axes.plot(span, roof, color=_INK, linewidth=1.4, zorder=1)
        corner = span[-1], roof[-1]
        axes.annotate(f"{text}{bandwidth:.3g} TB/s", corner, (0, 6), textcoords="offset points", ha="right")
        axes.set(xlim=span[[0, -1]], xlabel=name, ylim=(axes.get_ylim()[0], 2.5 * roof[-1]))
        _plain_log(axes.xaxis)
        _plain_log(axes.yaxis)
        return chart.svg()


def over_commits(steps: Sequence[Step], name: str) -> Markup:
    """One case's ratio to its peer or, without a peer, its time."""
    found = {place: x for place, step in enumerate(steps) for x in step.results if x.name == name}
    with_peer = any(x.ratio for x in found.values())
    values = {place: x.ratio.value for place, x in found.items() if x.ratio}
    values = values if with_peer else {place: x.seconds for place, x in found.items() if x.seconds}
    with _chart(5.4, 3.3) as chart:
        axes = chart.figure.subplots()
        axes.step(list(values), list(values.values()), where="mid", color=_SERIES[0], linewidth=1.4)
        for place, step in enumerate(steps):
            mark = next((x for x in marks(step) if x.name == name and x.verdict in (FASTER, SLOWER)), None)
            colour = _SERIES[0] if mark is None else _LOSS if mark.regressed else _GAIN
            if place in values:
                if ratio := found[place].ratio:
                    axes.plot([place] * 2, ratio[1:], color=colour, linewidth=1)
                figure = factor(values[place]) if with_peer else duration(values[place])
                chart.dot(axes, place, values[place], f"{step.code} {step.code.subject}: {figure}", colour)
            elif step.skipped or (place in found and not found[place].ok):
                word, colour = ("does not build", _SERIES[-1]) if step.skipped else ("wrong", _LOSS)
                axes.text(
                    place, 0.04, word, color=colour, rotation=90, ha="center", transform=axes.get_xaxis_transform()
                )
            if mark and mark.time and place in values:
                axes.axvline(place - 0.5, color=colour, linestyle=":", linewidth=1)
                text, side = f"time {shift(mark.time).split()[0]}", "left" if place < 0.8 * len(steps) else "right"
                axes.annotate(text, (place, values[place]), (0, -15), textcoords="offset points", color=colour, ha=side)
        if with_peer:
            axes.axhline(1, color=_INK, linewidth=0.8, alpha=0.6)
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x" if with_peer else duration(value)))
        ticks = range(0, len(steps), -(-len(steps) // 16))
        axes.set_xticks(
            ticks, [steps[place].code.commit[:7] + "+" * steps[place].code.modified for place in ticks], rotation=60
        )
        axes.set(xlim=(-0.7, len(steps) - 0.3), ylabel="speed-up over the peer" if with_peer else "time")
        axes.margins(y=0.18)
        return chart.svg()


def _order(value: Any) -> tuple:
    parts = value if isinstance(value, list) else [value]
    return (0, parts) if all(isinstance(part, int | float) for part in parts) else (1, [str(value)])


def landscape(search: Search) -> Markup:
    """All right configs by rank, and then by the value of each parameter that varied."""
    trials = search.right
    values = {
        name: sorted({str(x.config.get(name)): x.config.get(name) for x in trials}.values(), key=_order)
        for name in search.config
    }
    values = {name: seen for name, seen in values.items() if len(seen) > 1}
    across = min(4, 1 + len(values))
    down = -(-(1 + len(values)) // across)
    with _chart(11, 2.7 * down) as chart:
        panels = list(chart.figure.subplots(down, across, sharey=True, squeeze=False).flat)
        slowness, random = [x.seconds / trials[0].seconds for x in trials], np.random.default_rng(0)
        special = {str(search.default): ("default", _SERIES[1]), str(search.config): ("chosen", _GAIN)}
        for axes, name in zip(panels, [None, *values], strict=False):
            places = np.arange(1.0, len(trials) + 1)
            if name is not None:
                texts = list(map(str, values[name]))
                places = [texts.index(str(x.config.get(name))) for x in trials] + random.uniform(-0.2, 0.2, len(trials))
                ticks = range(0, len(texts), -(-len(texts) // 8))
                axes.set_xticks(
                    ticks, [_label(texts[tick], 12) for tick in ticks], rotation=30 * (len("".join(texts)) > 24)
                )
            axes.set(yscale="log", xlabel="rank" if name is None else _label(name))
            axes.scatter(places, slowness, 12, _SERIES[0], alpha=0.45, linewidths=0)
            for place, slow, x in zip(places, slowness, trials, strict=True):
                if word_and_colour := special.get(str(x.config)):
                    word, colour = word_and_colour
                    chart.dot(
                        axes,
                        float(place),
                        slow,
                        f"{word}: {x.config}, {duration(x.seconds)}",
                        colour,
                        markersize=7,
                        label=word,
                    )
        for axes in panels[1 + len(values) :]:
            axes.remove()
        _plain_log(panels[0].yaxis, "x")
        panels[0].set_ylabel("time over the best")
        if panels[0].get_legend_handles_labels()[0]:
            panels[0].legend(loc="upper left", handletextpad=0)
        return chart.svg()
