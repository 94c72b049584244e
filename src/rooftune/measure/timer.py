"""The timer. Contenders take short turns in shuffled order, so that drift in clocks and power hits all alike."""

import random
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

K = TypeVar("K", bound=Hashable)

TURN_SECONDS = 2e-3
LONG_CALL_SECONDS = 2e-2
MOST_CALLS_PER_TURN = 64
"""CUDA queues about a thousand launches before it makes the host wait."""

PROTOCOL: dict[str, Any] = {"method": 1, "turn seconds": TURN_SECONDS, "turns between": "contenders"}
"""Records are comparable only if these are equal. Count the method up when a change to it can move the figures."""

_CYCLES_PER_SECOND = 2e9


@dataclass
class Samples:
    """Seconds per call, one figure per round."""

    device: list[float] = field(default_factory=list)
    """Between two events around calls that were all queued before the first began. Empty for CPU code."""
    wall: list[float] = field(default_factory=list)
    """From the call until its result is ready, on an idle GPU."""
    host: list[float] = field(default_factory=list)
    """Until the call returns."""

    def on(self, clock: str) -> list[float]:
        return self.device if clock == "device" and self.device else self.wall

    def median(self, clock: str) -> float:
        return statistics.median(self.on(clock))


class Runner:
    """One contender's turns."""

    def __init__(self, run: Callable[[], Any], device: torch.device, turn_seconds: float = TURN_SECONDS) -> None:
        self.run, self.device, self.samples = run, device, Samples()
        self._blocking()
        self.host, self.wall = self._blocking()
        most = MOST_CALLS_PER_TURN if device.type == "cuda" else 1000
        self.calls = max(1, min(most, round(turn_seconds / self.wall)))
        self.long = self.wall > LONG_CALL_SECONDS

    def _blocking(self) -> tuple[float, float]:
        wait = torch.cuda.current_stream(self.device).synchronize if self.device.type == "cuda" else lambda: None
        wait()
        start = time.perf_counter()
        self.run()
        returned = time.perf_counter()
        wait()
        return returned - start, max(time.perf_counter() - start, 1e-9)

    def _queued(self) -> None:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        # Hold the GPU for as long as the host needs to get ahead of it, and no longer: a pause lets it cool.
        ahead = self.calls if self.host > 0.3 * self.wall else 1
        torch.cuda._sleep(int((1.5 * self.host * (ahead + 1) + 5e-5) * _CYCLES_PER_SECOND))
        if self.calls > 1:
            self.run()  # the cache then holds this contender's leavings, not the last one's
        start.record()
        began = time.perf_counter()
        for _ in range(self.calls):
            self.run()
        host = (time.perf_counter() - began) / self.calls
        end.record()
        end.synchronize()
        self.samples.device.append(start.elapsed_time(end) / 1e3 / self.calls)
        self.samples.host.append(min(host, self.wall))  # a call that waits for the GPU has waited for the hold too

    def _long(self) -> None:
        """A call this long hides its own launch, so one serves for every clock."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        began = time.perf_counter()
        self.run()
        self.samples.host.append(time.perf_counter() - began)
        end.record()
        end.synchronize()
        self.samples.wall.append(time.perf_counter() - began)
        self.samples.device.append(start.elapsed_time(end) / 1e3)

    def turn(self, wall: bool = True) -> None:
        if self.device.type == "cuda":
            with torch.cuda.device(self.device):
                if self.long:
                    return self._long()
                self._queued()
        if wall or self.device.type != "cuda":
            repeats = min(self.calls, 5) if self.device.type == "cuda" else self.calls
            self.samples.wall.append(statistics.median(self._blocking()[1] for _ in range(repeats)))


def race(
    contenders: Mapping[K, Callable[[], Any]], device: torch.device, seconds: float = 1, least_rounds: int = 10
) -> dict[K, Samples]:
    """Time each contender once a round, for about this long."""
    runners = {name: Runner(run, device) for name, run in contenders.items()}
    order, shuffle = list(runners.values()), random.Random().shuffle
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < least_rounds or (time.perf_counter() < deadline and rounds < 1000):
        shuffle(order)
        for runner in order:
            runner.turn()
        rounds += 1
    return {name: runner.samples for name, runner in runners.items()}
