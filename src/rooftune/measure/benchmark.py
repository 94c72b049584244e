"""`bench`: check one call, then time it beside its peers."""

import importlib.util
import math
from collections.abc import Collection, Mapping
from typing import Any

import torch

from rooftune.core import toolchain
from rooftune.core.arrays import as_tensor, device_of
from rooftune.core.declaration import Call, Cost, Part, Peer
from rooftune.core.gpu import Gpu, gpu_of
from rooftune.core.keys import exact_key
from rooftune.core.loading import UsageError
from rooftune.core.op import Op, own_config, resolve, without_tuning
from rooftune.measure.accuracy import Judge
from rooftune.measure.checker import describe_error
from rooftune.measure.comparison import Verdict
from rooftune.measure.contender import Contender
from rooftune.measure.inputs import arrays_in, declared, private_copy, rotation
from rooftune.measure.result import OURS, Result, Timing
from rooftune.measure.roofs import roof
from rooftune.measure.timer import Runner, Samples, race

COMPARABLE_ERROR = 10
"""A peer's setting counts if its error is within this factor of the tolerance, or twice its first setting's."""
WRONG_PEER = 0.1
"""A peer may be less precise than we are, but beyond this error it does another job."""


def cost_of(op: Op, call: Call) -> Cost | None:
    with declared(f"the cost of {op.name}"):
        cost = op.describe(call).to(op.cost) if op.cost else None
    if cost is None or isinstance(cost, Cost):
        return cost
    if not isinstance(cost, tuple | list) or len(cost) != 2:
        raise UsageError(f"cost of {op.name} must return (bytes, operations); got {cost!r}")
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
    if verdict.error > min(0.5, max(WRONG_PEER, COMPARABLE_ERROR * (judge.tolerance or 0))):
        raise ValueError(f"its result is wrong: {verdict.fault}")
    return setting, verdict, Contender.of_peer(peer, setting).start(calls)


def checked(
    op: Op, call: Call, case: str, config: Mapping[str, Any] | None, raising: bool = True
) -> tuple[Result, Judge]:
    """A result with no times yet. Without `raising`, an exception from the op is its fault."""
    result, judge = unchecked(op, call, case, config), Judge(op, call)
    try:
        verdict = judge(Contender.of_op(op, call, config))
    except Exception as error:
        if raising or isinstance(error, UsageError | torch.OutOfMemoryError):
            raise
        verdict = Verdict(math.inf, describe_error(error))
    result.error, result.fault = verdict.error, verdict.fault
    return result, judge


def unchecked(op: Op, call: Call, case: str, config: Mapping[str, Any] | None) -> Result:
    facts = op.name, case or op.entry(call, {}).problem, *op.choose(call, config), op.clock, math.inf
    return Result(*facts, arguments=call.to(exact_key))


def add_code(
    result: Result, op: Op, call: Call, config: Mapping[str, Any] | None, compile_for: Gpu | None = None
) -> None:
    """Note the op's source, and what the machine code of each Triton kernel that the call launches uses."""
    try:
        with toolchain.record_launches(compile_for) as launches:
            Contender.of_op(op, call, config).once(private_copy(call))
        result.digest, result.kernels = (
            op.digest,
            list(map(toolchain.resources, dict.fromkeys(x.compiled for x in launches))),
        )
    except Exception as error:
        if type(error).__module__.startswith("triton.compiler"):
            result.fault = describe_error(error)
        else:  # a failure to read the kernels is no fault of the op
            result.notes.append(f"{result.name}: its kernels could not be read ({describe_error(error)})")


def measure(
    op: Op,
    call: Call,
    case: str = "",
    config: Mapping[str, Any] | None = None,
    seconds: float = 1,
    peers: Collection[str] | None = None,
    parts: bool = True,
    inspect: bool = False,
    raising: bool = True,
) -> Result:
    """Check one call, and time it and these peers (by default, those that are not optional) for about this long.

    `parts` times its stages too, and `inspect` reads its kernels' machine code.
    """
    wanted = {name: peer for name, peer in op.peers.items() if (not peer.optional if peers is None else name in peers)}
    with without_tuning(), torch.no_grad():
        result, judge = checked(op, call, case, config, raising)
        if result.ok:
            if inspect:
                add_code(result, op, call, config)
            _time(result, judge, Contender.of_op(op, call, config), wanted, seconds, parts)
        return result


def _time(
    result: Result, judge: Judge, ours: Contender, peers: Mapping[str, Peer], seconds: float, with_parts: bool
) -> None:
    op, call = judge.op, judge.call
    device = device_of(call)
    gpu = gpu_of(device)
    if gpu is None and op.folder:
        result.notes.append("not timed: on CPU arrays rooftune runs no kernel of its own")
        return

    calls = rotation(call, gpu.l2_bytes if gpu else 0)
    entrants, result.timings = {OURS: ours.start(calls)}, {OURS: Timing(result.error, Samples())}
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
        if part and not with_parts:
            continue
        runs = {name: parts[part].run for name, parts in entrants.items() if part in parts}
        for name in [name for name in runs if part and name != OURS]:
            try:
                runs[name]()
            except Exception as error:
                result.notes.append(f"{name}'s {part} skipped: {describe_error(error)}")
                del runs[name]
        for name, samples in race(runs, device, *((seconds / 8, 6) if part else (seconds, 10))).items():
            if part:
                result.timings[name].parts[part], result.items[part] = samples, ours_part.items
            else:
                result.timings[name].samples = samples
    result.cost = cost_of(op, call)
    result.roof = roof(result.cost, gpu) if result.cost and gpu else None


def bench(op: Any, /, *args: Any, config: Mapping[str, Any] | None = None, **kwargs: Any) -> Result:
    """Check `op(*args, **kwargs)` against its reference, then time it beside its peers, on private copies."""
    return measure(*resolve(op, Call(*args, **kwargs)), config=own_config(op, config))
