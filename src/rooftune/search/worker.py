"""The process that runs candidates. Whatever one does to it, the caller's process and data are out of reach.

    ("load", file) or ("load",) to unload     answers ("ready",)
    ("try", config, compile limit)            answers ("begin", config), then ("compiling", config) and later
                                              begins again, or ("trial", config, seconds, fault, took, sound)
    ("stop",)                                 answers ("stopped",)
    ("race", configs, seconds)                answers ("times", samples)

A load or a race may answer ("error", text). Configs travel as their numbers in the space.
"""

import math
import time
from collections.abc import Callable, Hashable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from rooftune.core import trust
from rooftune.core.arrays import device_of
from rooftune.core.cache import clear_cache
from rooftune.core.gpu import gpu_of
from rooftune.measure.accuracy import Judge
from rooftune.measure.checker import describe_error
from rooftune.measure.contender import Contender
from rooftune.measure.inputs import rotation
from rooftune.measure.supervisor import serve_parent
from rooftune.measure.timer import Runner, Samples, race
from rooftune.search import transport
from rooftune.search.compiling import Compilers, Pending

CLEAR_LOSER = 1.3
"""A config whose first turn takes this many times the best so far gets no second."""


class Bench:
    """One problem, loaded."""

    def __init__(self, path: Path) -> None:
        self.op, calls = transport.receive(path)
        self.call = calls[""]
        self.device = device_of(self.call)
        gpu = gpu_of(self.device)
        if gpu:
            torch.cuda.set_device(self.device)
        self.judges = {name: Judge(self.op, call) for name, call in calls.items()}
        self.calls = rotation(self.call, gpu.l2_bytes if gpu else 0)
        self.best = math.inf
        self.trusted: int | None = None

    def _fault(self, number: int) -> str | None:
        op, config = self.op, self.op.space[number]
        for name, judge in self.judges.items():
            valid = op.refusal(config, op.describe(judge.call)) is None
            if valid and (fault := judge(Contender.of_op(op, judge.call, config)).fault):
                return f"in the case {name}, {fault}" if name else fault
        return None

    def _timed(self, number: int) -> Callable[[], Any]:
        return Contender.of_op(self.op, self.call, self.op.space[number]).start(self.calls)[""].run

    def trial(self, number: int) -> tuple[float, str | None]:
        if fault := self._fault(number):
            return math.inf, fault
        runner = Runner(self._timed(number), self.device, turn_seconds=1e-3)
        for _ in range(5):
            runner.turn(wall=self.op.clock == "wall")
            if min(runner.samples.on(self.op.clock)) > CLEAR_LOSER * self.best:
                break
        seconds = runner.samples.median(self.op.clock)
        self.best, self.trusted = min(self.best, seconds), number
        return seconds, None

    def is_sound(self) -> bool:
        """After a failure: whether CUDA still works, and no stray write has spoilt the inputs or the reference."""
        try:
            if self.device.type == "cuda":
                torch.cuda.synchronize()
            return self.trusted is None or self._fault(self.trusted) is None
        except Exception:
            return False

    def race(self, numbers: list[int], seconds: float) -> dict[int, Samples | str]:
        """Each config's samples or, as a race between threads may show only now and then, its fault."""
        samples = race({number: self._timed(number) for number in numbers}, self.device, seconds, least_rounds=12)
        for judge in self.judges.values():
            judge.dtypes = None  # the default comes first
        return {number: self._fault(number) or samples[number] for number in numbers}


def serve(connection: Connection) -> None:
    bench, compilers, compile_limit = None, Compilers(), math.inf
    queue: dict[int, Hashable] = {}
    """The configs to try, each with the compilation that it waits for."""
    while True:
        compilers.collect(compile_limit)
        ready = next((number for number, key in queue.items() if key not in compilers.children), None)
        if connection.poll(0 if ready is not None else 0.01 if queue else None):
            request, *details = connection.recv()
            if request == "try":
                queue[details[0]], compile_limit = None, details[1]
                continue
            queue.clear()
            compilers.cancel()
            try:
                if request == "stop":
                    connection.send(("stopped",))
                elif request == "race" and bench:
                    connection.send(("times", bench.race(*details)))
                else:
                    bench, compilers = None, Compilers()
                    clear_cache()
                    torch.cuda.empty_cache()
                    bench = Bench(*details) if details else None
                    connection.send(("ready",))
            except Exception as error:
                connection.send(("error", describe_error(error)))
        elif ready is not None and bench:
            connection.send(("begin", ready))
            began = time.monotonic()
            try:
                with compilers.in_use():
                    seconds, fault = bench.trial(ready)
            except Pending as pending:
                queue[ready] = pending.key
                connection.send(("compiling", ready))
                continue
            except Exception as error:
                seconds, fault = math.inf, describe_error(error).replace("CompilerError", "compiling failed")
            del queue[ready]
            sound = fault is None or bench.is_sound()
            connection.send(("trial", ready, seconds, fault, time.monotonic() - began, sound))


if __name__ == "__main__":
    with trust.unconditionally():  # each candidate is checked here
        serve_parent(serve)
