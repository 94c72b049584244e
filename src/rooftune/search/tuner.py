"""`tune`: check and time each config, race the best against the default, and store a real gain."""

import datetime
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from rooftune.core import store
from rooftune.core.arrays import device_of
from rooftune.core.cache import clear_cache
from rooftune.core.declaration import Call
from rooftune.core.gpu import gpu_of
from rooftune.core.op import Op, on_missing_entry, resolve
from rooftune.core.space import Config, ConfigError, plain
from rooftune.measure.accuracy import Judge
from rooftune.measure.checker import describe_error, some_configs
from rooftune.measure.contender import Contender
from rooftune.measure.inputs import rotation
from rooftune.measure.stats import Ratio, speedup
from rooftune.measure.table import duration
from rooftune.measure.timer import Runner, race

DEFAULT_BUDGET = 30.0
FINALISTS = 3
LEAST_GAIN = 1.005
"""A challenger wins only if its whole interval lies this far above the default."""


@dataclass
class Trial:
    config: Config
    seconds: float = math.inf
    fault: str | None = None


@dataclass(repr=False)
class Tuned:
    """What `tune` found."""

    op: str
    problem: str
    config: Config
    seconds: float
    default: Config
    gain: Ratio | None
    """How many times as fast the winner is as the default, if it is another config and the default is right."""
    trials: list[Trial] = field(default_factory=list)

    def __repr__(self) -> str:
        dropped = [trial for trial in self.trials if trial.fault]
        outcome = (
            f"{self.gain} the default"
            if self.gain
            else "the default"
            if self.config == self.default
            else "the default is wrong"
        )
        return "\n".join(
            [
                f"{self.op} {self.problem}: {duration(self.seconds)}, {outcome}, from {len(self.trials)} trials",
                f"  config={self.config}",
                *(f"  dropped {trial.config}: {trial.fault}" for trial in dropped),
            ]
        )


def tune_call(op: Op, call: Call, budget: float, progress: Callable[[float], None] = lambda share: None) -> Tuned:
    if not budget > 0:
        raise ValueError(f"budget is a number of seconds above 0; got {budget!r}")
    started, device = time.monotonic(), device_of(call)
    gpu = gpu_of(device)
    if gpu is None and op.folder:
        raise ValueError(f"{op.name} runs no kernel of its own on CPU arrays, so there is nothing to tune")
    default, judge = op.default_config(op.describe(call)), Judge(op, call)
    calls = rotation(call, gpu.l2_bytes if gpu else 0)

    def timed(config: Config) -> Callable[[], Any]:
        return Contender.of_op(op, call, config).start(calls)[""].run

    candidates = some_configs(op, call, 10_000)
    candidates.sort(key=lambda config: sum(config[name] != default[name] for name in default))
    trials = []
    for config in dict.fromkeys([default, *candidates]):
        trials.append(trial := Trial(config))
        try:
            trial.fault = judge(Contender.of_op(op, call, config)).fault
            if trial.fault is None:
                runner = Runner(timed(config), device)
                for _ in range(3):
                    runner.turn()
                trial.seconds = runner.samples.median(op.clock)
        except Exception as error:
            trial.fault = describe_error(error)
        progress(max(len(trials) / len(candidates), (time.monotonic() - started) / budget))
        if time.monotonic() - started > 0.9 * budget:
            break

    right = sorted((trial for trial in trials if trial.fault is None), key=lambda trial: trial.seconds)
    if not right:
        raise ConfigError(f"no config of {op.name} gave the right result. The default, {default}: {trials[0].fault}")
    finalists = {trial.config for trial in right[:FINALISTS]} | ({default} if trials[0].fault is None else set())
    samples = race({config: timed(config) for config in finalists}, device, 0.1 * budget if budget < 10 else 1, 12)
    winner, gain = min(finalists, key=lambda config: samples[config].median(op.clock)), None
    if default in finalists and winner != default:
        gain = speedup(samples[winner].on(op.clock), samples[default].on(op.clock), confidence=0.99)
        if gain.low < LEAST_GAIN:
            winner, gain = default, None
    entry = replace(
        op.entry(call, {name: plain(value) for name, value in winner.items()}),
        source=op.digest,
        seconds=samples[winner].median(op.clock),
        default_seconds=samples[default].median(op.clock) if default in samples else None,
        date=datetime.date.today().isoformat(),
    )
    store.save(entry)
    return Tuned(op.name, entry.problem, winner, samples[winner].median(op.clock), default, gain, trials)


@contextmanager
def _on_missing_entry(hook: Callable[[Op, Call], None] | None) -> Iterator[None]:
    token = on_missing_entry.set(hook)
    clear_cache()  # cached plans would never ask
    try:
        yield
    finally:
        on_missing_entry.reset(token)


def tune(op: Any, /, *args: Any, budget: float = DEFAULT_BUDGET, **kwargs: Any) -> Tuned:
    """Search for about `budget` seconds for the fastest right config for this call, and store it."""
    with _on_missing_entry(None), torch.no_grad():
        return tune_call(*resolve(op, Call(*args, **kwargs)), budget)


@contextmanager
def tuning(budget: float = DEFAULT_BUDGET) -> Iterator[None]:
    """Tune each problem met inside that has no tuned config yet, for about `budget` seconds each."""

    def tune_problem(op: Op, call: Call) -> None:
        if not op.folder or gpu_of(device_of(call)):
            tune(op, *call.args, budget=budget, **call.kwargs)

    with _on_missing_entry(tune_problem):
        yield
