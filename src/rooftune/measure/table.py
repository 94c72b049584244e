"""Results as tables. Users' text goes in as text, never as markup."""

import io
import statistics
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from rooftune.measure.result import OURS, Result, grouped, mean_and_worst
from rooftune.measure.timer import Samples


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    value = seconds * scale
    return f"{value:.{3 if value < 10 and unit != 'µs' else 2 if value < 100 else 1}f} {unit}"


def plain_table(headers: Sequence[str], rows: Iterable[Sequence[str | Text]], left: int = 1) -> Table:
    """A table whose first `left` columns are words and whose others are figures."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for place, header in enumerate(headers):
        table.add_column(header, justify="left" if place < left else "right", overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(cell) for cell in row))
    return table


def _times(samples: Samples) -> list[str]:
    return [
        duration(statistics.median(times)) if times else "" for times in (samples.device, samples.wall, samples.host)
    ]


def _rate(result: Result, seconds: float) -> str:
    if result.cost and result.cost.flops and not (result.roof and result.roof.bound == "memory"):
        return f"{result.cost.flops / seconds / 1e12:.1f} TFLOP/s"
    return f"{result.cost.bytes / seconds / 1e9:.0f} GB/s" if result.cost else ""


def _ratio(result: Result, name: str, part: str = "") -> Text:
    if name == OURS:
        return Text()
    ratio = result.ratio_to(name, part)
    return Text(str(ratio), "green" if ratio.low > 1 else "red" if ratio.high < 1 else "")


def _rows(result: Result) -> Iterable[list[str | Text]]:
    title = result.name
    if not result.timings:
        verdict = Text("not timed") if result.ok else Text("WRONG", "bold red")
        yield [title, OURS, "", "", "", verdict, "", "", f"{result.error:.1e}"]
    for name, timing in result.timings.items():
        seconds = timing.samples.median(result.clock)
        share = f"{result.roof_share(name):.0%}" if result.roof else ""
        figures = _rate(result, seconds), share, f"{timing.error:.1e}"
        yield [title if name == OURS else "", name, *_times(timing.samples), _ratio(result, name), *figures]
    for part, items in result.items.items():
        for name, timing in result.timings.items():
            if samples := timing.parts.get(part):
                rate = f"{items / samples.median('device') / 1e9:.2f} G/s" if items else ""
                yield [f"  {part}" if name == OURS else "", name, *_times(samples), _ratio(result, name, part), rate]


def results_table(results: Sequence[Result]) -> RenderableType:
    """One line per contender. A peer's line says how many times as fast we are, with the 95% interval."""
    headers = "case", "kernel", "device", "wall", "host", "our speed-up", "rate", "of roof", "error"
    notes = [f"{x.name} is wrong with {x.config}: {x.fault}" for x in results if x.fault]
    notes += dict.fromkeys(note for result in results for note in result.notes)
    for group, members in grouped(results).items():
        if len(members) > 1 and (figures := mean_and_worst(members)):
            notes.append("{}: {:.3f}x the fastest peer (geometric mean), {:.3f}x at worst".format(group, *figures))
    table = plain_table(headers, (row for result in results for row in _rows(result)), left=2)
    return Group(table, *map(Text, notes))


def as_text(renderable: RenderableType) -> str:
    text = io.StringIO()
    Console(file=text, width=250, force_jupyter=False, color_system=None).print(renderable)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
