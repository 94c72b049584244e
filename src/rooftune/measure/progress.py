"""Progress on standard error: a bar on a terminal or in a notebook, a line a step elsewhere."""

import sys

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn


class Steps:
    def __init__(self, total: int) -> None:
        self.total, self.done, self.label = total, 0, ""
        console = Console(stderr=True)
        columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
        self.bar = Progress(*columns, console=console, transient=True)
        self.live = console.is_terminal or console.is_jupyter
        self.task = self.bar.add_task("", total=total)

    def __enter__(self) -> "Steps":
        if self.live:
            self.bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self.live:
            self.bar.stop()

    def begin(self, label: str) -> None:
        self.done, self.label = self.done + 1, label
        self.total = max(self.total, self.done)
        self.bar.update(self.task, description=label, completed=self.done - 1, total=self.total)
        if not self.live:
            print(f"[{self.done}/{self.total}] {label}", file=sys.stderr, flush=True)

    def begin_one_of(self, label: str, left: int) -> None:
        """For work whose amount shows only as it goes."""
        self.total = self.done + left
        self.begin(label)

    def advance(self, share: float, note: str) -> None:
        """How far the current step has come."""
        self.bar.update(self.task, description=f"{self.label}: {note}", completed=self.done - 1 + min(share, 1))
