"""`bench`: check one call, then time it beside its peers."""

import importlib.util
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from rooftune.core.arrays import as_tensor, device_of
from rooftune.core.declaration import Call, Cost, Part, Peer
from rooftune.core.gpu import gpu_of
from rooftune.core.op import Op, on_missing_entry, resolve
from rooftune.core.space import Config
from rooftune.measure.accuracy import Judge, Verdict
from rooftune.measure.contender import Contender
from rooftune.measure.inputs import arrays_in, rotation
from rooftune.measure.roofs import Roof, roof
from rooftune.measure.stats import Ratio, speedup
from rooftune.measure.timer import Runner, Samples, race

OURS = "rooftune"

COMPARABLE_ERROR = 10
"""A peer's setting counts if its error is within this factor of the tolerance, or twice its first setting's."""


@dataclass
class Timing:
    """One contender's figures."""

    error: float
    samples: Samples
    parts: dict[str, Samples] = field(default_factory=dict)
    setting: Mapping[str, Any] = field(default_factory=dict)


@dataclass(repr=False)
class Result:
    """What `bench` found. It prints as a table."""

    op: str
    case: str
    config: Config
    source: str
    clock: str
    error: float
    fault: str | None = None
    """What is wrong with the result. A wrong result has no time."""
    timings: dict[str, Timing] = field(default_factory=dict)
    """Ours under "rooftune", then each peer's."""
    items: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    cost: Cost | None = None
    roof: Roof | None = None

    @property
    def ok(self) -> bool:
        return self.fault is None

    @property
    def seconds(self) -> float | None:
        """Our median time on the op's clock."""
        return self.timings[OURS].samples.median(self.clock) if self.timings else None

    @property
    def ratios(self) -> dict[str, Ratio]:
        """How many times as fast we are as each peer."""
        return {name: self.ratio_to(name) for name in self.timings if name != OURS}

    @property
    def ratio(self) -> Ratio | None:
        """The ratio to the fastest peer."""
        return min(self.ratios.values(), default=None)

    def ratio_to(self, peer: str, part: str = "") -> Ratio:
        ours, theirs = (x.parts[part] if part else x.samples for x in (self.timings[OURS], self.timings[peer]))
        return speedup(ours.on(self.clock), theirs.on(self.clock))

    def __repr__(self) -> str:
        from rooftune.measure.table import as_text, results_table

        return as_text(results_table([self]))


def cost_of(op: Op, call: Call) -> Cost | None:
    cost = op.describe(call).to(op.cost) if op.cost else None
    if cost is None or isinstance(cost, Cost):
        return cost
    dtypes = [tensor.dtype for tensor in map(as_tensor, arrays_in(call)) if tensor.is_floating_point()]
    return Cost(cost[0], cost[1], dtypes[0] if dtypes else torch.float32)


def _best_setting(
    peer: Peer, judge: Judge, calls: list[Call], clock: str
) -> tuple[Mapping[str, Any], Verdict, dict[str, Part]]:
    """The peer's fastest setting at an error comparable to ours or to its own first setting's."""
    tried: list[tuple[float, Mapping[str, Any], Verdict]] = []
    for setting in peer.settings:
        contender = Contender.of_peer(peer, setting)
        try:
            verdict = judge(contender)
        except Exception:
            if len(peer.settings) == 1 or (setting is peer.settings[-1] and not tried):
                raise
            continue  # not every setting suits every problem
        seconds = 0.0
        if len(peer.settings) > 1:
            runner = Runner(contender.start(calls)[""].run, device_of(judge.call))
            seconds = runner.wall
            if seconds < 2 * min((x[0] for x in tried), default=math.inf):
                for _ in range(2):
                    runner.turn()
                seconds = min(runner.samples.on(clock))
            del runner
        tried.append((seconds, setting, verdict))
    limit = max(COMPARABLE_ERROR * (judge.tolerance or 0), 2 * tried[0][2].error)
    _, setting, verdict = min((x for x in tried if x[2].error <= limit), key=lambda x: x[0])
    if verdict.error > 0.5:
        raise ValueError(f"its result is wrong: {verdict.fault}")
    return setting, verdict, Contender.of_peer(peer, setting).start(calls)


def measure(
    op: Op,
    call: Call,
    case: str = "",
    config: Mapping[str, Any] | None = None,
    seconds: float = 1,
    peers: Collection[str] | None = None,
) -> Result:
    """Check one call, and time it and these peers (by default, those that are not optional) for about this long."""
    token = on_missing_entry.set(None)
    try:
        with torch.no_grad():
            return _measure(
                op,
                call,
                case,
                config,
                seconds,
                {
                    name: peer
                    for name, peer in op.peers.items()
                    if (not peer.optional if peers is None else name in peers)
                },
            )
    finally:
        on_missing_entry.reset(token)


def _measure(
    op: Op, call: Call, case: str, config: Mapping[str, Any] | None, seconds: float, peers: Mapping[str, Peer]
) -> Result:
    device = device_of(call)
    gpu = gpu_of(device)
    choice, ours, judge = op.choose(call, config), Contender.of_op(op, call, config), Judge(op, call)
    verdict = judge(ours)
    result = Result(op.name, case or op.entry(call, {}).problem, *choice, op.clock, verdict.error, verdict.fault)
    if verdict.fault:
        return result
    if gpu is None and op.folder:
        result.notes.append("not timed: on CPU arrays rooftune runs no kernel of its own")
        return result

    calls = rotation(call, gpu.l2_bytes if gpu else 0)
    entrants, result.timings = {OURS: ours.start(calls)}, {OURS: Timing(verdict.error, Samples())}
    for name, peer in peers.items():
        if peer.needs and importlib.util.find_spec(peer.needs) is None:
            result.notes.append(f"{name} skipped: {peer.needs} is not installed")
            continue
        try:
            setting, theirs, entrants[name] = _best_setting(peer, judge, calls, op.clock)
            result.timings[name] = Timing(theirs.error, Samples(), setting=setting)
        except Exception as error:
            result.notes.append(f"{name} skipped: {type(error).__name__}: {error}")

    for part, ours_part in entrants[OURS].items():
        runs = {name: parts[part].run for name, parts in entrants.items() if part in parts}
        for name, samples in race(runs, device, *((seconds / 8, 6) if part else (seconds, 10))).items():
            if part:
                result.timings[name].parts[part], result.items[part] = samples, ours_part.items
            else:
                result.timings[name].samples = samples
    result.cost = cost_of(op, call)
    result.roof = roof(result.cost, gpu) if result.cost and gpu else None
    return result


def bench(op: Any, /, *args: Any, config: Mapping[str, Any] | None = None, **kwargs: Any) -> Result:
    """Check `op(*args, **kwargs)` against its reference, then time it beside its peers, on private copies."""
    return measure(*resolve(op, Call(*args, **kwargs)), config=config)
