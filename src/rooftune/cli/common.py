"""Options and output that the commands share."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from rooftune.core.loading import UsageError, builtin_ops, load, select_cases
from rooftune.core.op import Op


def _writable(path: Path | None) -> Path | None:
    """Refuse a bad path before the work, not after it."""
    if path is not None and not os.access(path.parent, os.W_OK):
        raise typer.BadParameter(f"cannot write in the folder {path.parent}")
    return path


Targets = Annotated[
    list[str] | None,
    typer.Argument(
        help="Built-in ops (gemm, stream, stream.dot) or Python files that declare ops. Default: all built-in."
    ),
]
Patterns = Annotated[list[str] | None, typer.Option("--case", "-k", help="Only cases whose name contains this.")]
Sizes = Annotated[
    list[str] | None, typer.Option("--size", help="Your own case, named like the others: 1000x2000x512:bf16:nt.")
]
JsonFile = Annotated[
    Path | None, typer.Option("--json", help="Write the results here too.", dir_okay=False, callback=_writable)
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


class Steps:
    """Progress on standard error: a bar on a terminal, a line a step elsewhere."""

    def __init__(self, total: int) -> None:
        self.total, self.done = total, 0
        console = Console(stderr=True)
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
        self.bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
        self.task = self.bar.add_task("", total=total)

    def __enter__(self) -> "Steps":
        self.bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.bar.stop()

    def begin(self, label: str) -> None:
        self.done += 1
        self.bar.update(self.task, description=label, completed=self.done - 1)
        if self.bar.disable:
            typer.echo(f"[{self.done}/{self.total}] {label}", err=True)

    def advance(self, share: float) -> None:
        self.bar.update(self.task, completed=self.done - 1 + min(share, 1))
