"""Options and output that the commands share."""

import ast
import os
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console, RenderableType

from rooftune.core.loading import UsageError, split_target
from rooftune.measure import provenance
from rooftune.measure.jobs import Job


def writable(path: Path | None) -> Path | None:
    """Refuse a bad path before the work, not after it."""
    if path is not None and not os.access(path.parent, os.W_OK):
        raise typer.BadParameter(f"cannot write in the folder {path.parent}")
    return path


def _fit_for_results(path: Path | None) -> Path | None:
    """If --json is taken for a flag, the file of ops lands here."""
    if path is not None and path.suffix.lower() != ".json" and path.is_file():
        with path.open("rb") as file:
            if file.read(1) not in (b"", b"{"):
                raise typer.BadParameter(f"this names the file to write, and would destroy {path}")
    return writable(path)


Targets = Annotated[
    list[str] | None,
    typer.Argument(
        help="Built-in ops (gemm, nufft, stream, stream.dot) or Python files that declare ops. Default: all built-in."
    ),
]
Patterns = Annotated[list[str] | None, typer.Option("--case", "-k", help="Only cases whose name contains this.")]
Sizes = Annotated[
    list[str] | None, typer.Option("--size", help="Your own case, named like the others: 1000x2000x512:bf16:nt.")
]
ConfigText = Annotated[str | None, typer.Option("--config", help="Use this config: a Python dict, whole or in part.")]
JsonFile = Annotated[
    Path | None, typer.Option("--json", help="Write the results here too.", dir_okay=False, callback=_fit_for_results)
]


def code_of(wanted: list[Job]) -> provenance.Code | None:
    """The commit of the first op's source."""
    target, op, _ = wanted[0]
    return provenance.code_of(op.folder / "__init__.py" if op.folder else Path(split_target(target)[0]).resolve())


def show(*renderables: RenderableType) -> None:
    """Print at the terminal's width, or unfolded into a file or a pipe."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 250
    for renderable in renderables:
        console.print(renderable)


def parse_config(text: str | None) -> dict[str, Any] | None:
    try:
        config = None if text is None else ast.literal_eval(text.removeprefix("config="))
    except (SyntaxError, ValueError):
        config = text
    if config is not None and not isinstance(config, dict):
        raise UsageError(f"--config takes a Python dict, such as \"{{'stages': 3}}\"; got {text}")
    return config
