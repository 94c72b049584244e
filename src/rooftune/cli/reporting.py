"""`rooftune report`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from rooftune.cli.common import show, writable
from rooftune.core.loading import UsageError
from rooftune.measure import record
from rooftune.measure.record import Record
from rooftune.track import formats, pages, sheets


class Form(StrEnum):
    html = "html"
    markdown = "markdown"
    csv = "csv"


_BY_SUFFIX = {".html": Form.html, ".htm": Form.html, ".md": Form.markdown, ".csv": Form.csv}


def _update(paths: list[Path], runs: list[Record]) -> None:
    from rooftune.track.report import cards

    card, *others = cards(runs)
    if others:
        raise UsageError(f"these records are from different GPUs or protocols ({card.name}, {others[0].name})")
    texts = {}
    for path in paths:  # all are made before any is written
        try:
            texts[path] = pages.updated(path.read_bytes().decode(), card.results, str(path))
        except UnicodeDecodeError:
            raise UsageError(f"{path} is not UTF-8 text") from None
    for path, text in texts.items():
        path.write_bytes(text.encode())
    show(f"Updated {', '.join(map(str, paths))}")


def report(
    records: Annotated[
        list[Path], typer.Argument(help="What --json wrote for bench, compare, history, bisect or tune.")
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", dir_okay=False, callback=writable, help="Default: report.html.")
    ] = None,
    form: Annotated[
        Form | None,
        typer.Option("--format", help="Default: by the output's suffix. Without --output, tables are printed."),
    ] = None,
    title: Annotated[str, typer.Option(help="The page's heading.")] = "Kernel speed",
    update: Annotated[
        list[Path] | None,
        typer.Option(
            exists=True, dir_okay=False, writable=True, help="Make this Markdown page's marked tables anew instead."
        ),
    ] = None,
) -> None:
    """Turn records into one self-contained HTML page, or into Markdown or CSV."""
    if update:
        if output or form:
            raise UsageError("--update changes pages in place, and takes neither --output nor --format")
        return _update(update, [record.read_run(path) for path in records])
    form = form or (_BY_SUFFIX.get(output.suffix.lower()) if output else Form.html)
    if form is None:
        raise UsageError(f"{output} does not end in {', '.join(_BY_SUFFIX)}; say what to write with --format")
    if output and output.resolve() in map(Path.resolve, records):
        raise UsageError(f"--output would write over the record {output}")
    if form == Form.html:
        from rooftune.track.report import KINDS, page

        text, output = page([record.read(path, KINDS) for path in records], title), output or Path("report.html")
    else:
        tables = [sheets.sheet_of(*record.read(path, sheets.KINDS)) for path in records]
        if form == Form.csv and len(tables) > 1:
            raise UsageError("a CSV file holds one record")
        text = "\n".join(map(formats.as_csv if form == Form.csv else formats.markdown, tables))
    if output is None:
        return typer.echo(text, nl=False)
    # Without the mark, Excel reads a CSV file in the machine's old code page.
    output.write_text(
        text, encoding="utf-8-sig" if form == Form.csv and not text.isascii() else "utf-8", errors="replace"
    )
    show(f"Wrote {output}")
