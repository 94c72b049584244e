"""Options and output that the commands share."""

import ast
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from rich.console import Console, RenderableType

from rooftune.core.loading import UsageError, builtin_ops, load, select_cases
from rooftune.core.op import Op


def writable(path: Path | None) -> Path | None:
    """Refuse a bad path before the work, not after it."""
    if path is not None and not os.access(path.parent, os.W_OK):
        raise typer.BadParameter(f"cannot write in the folder {path.parent}")
    return path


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
    Path | None, typer.Option("--json", help="Write the results here too.", dir_okay=False, callback=writable)
]


class Job(NamedTuple):
    target: str
    op: Op
    cases: dict[str, Callable[[], Any]]


def jobs(
    targets: list[str] | None, patterns: list[str] | None, sizes: list[str] | None, small: bool = False
) -> list[Job]:
    """The ops and cases that a command line asks for. `small` prefers an op's checks to its benchmark cases."""
    if sizes and not targets:
        raise UsageError("--size needs an op to go with it, as in: rooftune bench gemm --size 1000x2000x512")
    found = []
    for target in targets or [op.name for op in builtin_ops()]:
        for op in load(target):
            declared = (op.checks or op.cases) if small else (op.cases or op.checks)
            if not declared and not sizes:
                raise UsageError(f"{op.name} has no cases; add cases={{name: function that returns the arguments}}")
            found.append(Job(target, op, select_cases(op, declared, patterns or (), sizes or ())))
    if not any(job.cases for job in found):
        raise UsageError(f"no case matches {' or '.join(patterns or ())}; `rooftune bench --list` shows them")
    return [job for job in found if job.cases]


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
