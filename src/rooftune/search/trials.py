"""One search's dealings with its worker: keep it fed, watch the clock, and replace it when it fails."""

import math
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from rooftune.core.op import Op
from rooftune.core.space import Config
from rooftune.measure.supervisor import Worker
from rooftune.measure.timer import Samples
from rooftune.search.journal import Trial

PATIENCE = 120.0
"""Seconds allowed for what a search cannot do without: starting a worker, the reference, and the default's trial."""


class TuningError(RuntimeError):
    """A search that could not be carried out, or in which no config was right."""


class WorkerError(TuningError):
    """The worker could not be set up, as when the GPU has no room for its copies."""


def new_worker() -> Worker:
    return Worker(["-m", "rooftune.search.worker"])


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Trials:
    def __init__(self, worker: Worker, op: Op, parcel: Path, budget: float) -> None:
        self.worker, self.op, self.parcel = worker, op, parcel
        self.run_limit, self.compile_limit = min(10, max(2, budget / 8)), max(8, budget / 3)
        self.longest: float | None = None
        """The longest that a right config's trial has taken."""
        self.loaded = False

    def load(self, deadline: float = math.inf) -> bool:
        """Have a worker with the problem loaded. Says whether that was done in time."""
        if not self.loaded:
            self.worker.start()
            self.worker.send("load", self.parcel)
            kind, *details = self.worker.receive(min(PATIENCE, deadline - time.monotonic()))
            self.loaded = kind == "ready"
            if not self.loaded:
                self.worker.stop()
                if time.monotonic() < deadline:
                    cause = details[0] if details else f"no answer in {PATIENCE:.0f} s"
                    raise WorkerError(f"a worker could not load {self.op.name} and work out its reference: {cause}")
        return self.loaded

    def _replace(self) -> None:
        self.worker.stop()
        self.worker.start()
        self.loaded = False

    def run(self, ask: Callable[[], Config | None], deadline: float, essential: bool = False) -> Iterator[Trial]:
        """Try what `ask` gives until it gives None or the deadline passes. An essential trial has no deadline."""
        sent: dict[int, bool] = {}
        """The configs that are out, and whether each waits for a compiler."""
        running, began, more = None, 0.0, True
        deadline = math.inf if essential else deadline
        compile_limit = max(self.compile_limit, PATIENCE * essential)
        while (more or sent) and time.monotonic() < deadline:
            if not self.loaded:
                if not self.load(deadline):
                    return
                for number in sent:
                    self.worker.send("try", number, compile_limit)
            # One to run and one to follow it. More only while others compile, since each later choice is wiser.
            waiting = sum(sent.values())
            hungry = more and len(sent) - waiting < 2 and waiting < _cores()
            limit = PATIENCE if essential else max(self.run_limit, 10 * (self.longest or 0))
            until = min(deadline, math.inf if running is None else began + limit)
            kind, *details = self.worker.receive(0 if hungry else min(PATIENCE, until - time.monotonic()))
            fault = None
            if kind == "begin":
                running, began, sent[details[0]] = details[0], time.monotonic(), False
            elif kind == "compiling":
                running, sent[details[0]] = None, True
            elif kind == "trial":
                number, seconds, fault, took, sound = details
                if fault is None:
                    self.longest = max(self.longest or 0, took)
                running = None
                del sent[number]
                if not sound:
                    self._replace()
                yield Trial(self.op.space[number], seconds, fault)
            elif kind == "died" or (running is not None and time.monotonic() >= began + limit):
                if running is None:
                    raise TuningError(f"the worker for {self.op.name} died between trials: {details[0]}")
                fault = (
                    f"it ended its process ({details[0]})" if kind == "died" else f"it did not finish in {limit:.0f} s"
                )
                number, running = running, None
                del sent[number]
                self._replace()
                yield Trial(self.op.space[number], fault=fault)
            elif hungry:
                config = ask()
                more = config is not None
                if config is not None:
                    sent[number := self.op.space.number(config)] = False
                    self.worker.send("try", number, compile_limit)
        self._settle(sent)

    def _settle(self, sent: dict[int, bool]) -> None:
        """Call off the trials that are still out. One that does not end at once costs the worker."""
        if not (sent and self.loaded):
            return
        self.worker.send("stop")
        until = time.monotonic() + max(0.5, 2 * (self.longest or 0))
        while (message := self.worker.receive(until - time.monotonic()))[0] != "stopped":
            if message[0] in ("silent", "died") or (message[0] == "trial" and not message[-1]):
                return self._replace()

    def race(self, configs: list[Config], seconds: float) -> dict[Config, Samples | str]:
        """Each config's samples from one shuffled race, or its fault."""
        self.load()
        self.worker.send("race", [self.op.space.number(config) for config in configs], seconds)
        kind, *details = self.worker.receive(PATIENCE + seconds)
        if kind != "times":
            self._replace()
            if len(configs) == 1:
                return {configs[0]: f"it failed: {details[0] if details else 'it did not finish'}"}
            # Find the culprit by running each alone. If none fails again, the last one is blamed.
            faults = {c: x for config in configs for c, x in self.race([config], seconds).items() if isinstance(x, str)}
            return {**(faults or {configs[-1]: "the race failed while it was among the finalists"})}
        return {self.op.space[number]: outcome for number, outcome in details[0].items()}
