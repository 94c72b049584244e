"""`tune`: search, race the finalists against the default, and store a real gain."""

import datetime
import itertools
import math
import os
import re
import tempfile
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from rooftune.core import store
from rooftune.core.arrays import device_of
from rooftune.core.cache import clear_cache
from rooftune.core.declaration import Call
from rooftune.core.gpu import gpu_of
from rooftune.core.op import Op, on_missing_entry, resolve, without_tuning
from rooftune.core.space import Config, ConfigError
from rooftune.core.workspace import capture_id
from rooftune.measure.checker import runs_on_cpu
from rooftune.measure.progress import Steps
from rooftune.measure.stats import Ratio, speedup
from rooftune.measure.supervisor import Worker
from rooftune.measure.table import duration
from rooftune.measure.timer import Samples
from rooftune.search import transport
from rooftune.search.journal import Journal, Trial
from rooftune.search.trials import Trials, TuningError, WorkerError, new_worker

DEFAULT_BUDGET = 30.0
FINALISTS = 3
LEAST_GAIN = 1.005
"""A challenger wins only if its whole 99% interval lies this far above the default."""


@dataclass(repr=False)
class Tuned:
    """What `tune` found. It prints the winner ready to paste."""

    op: str
    problem: str
    config: Config
    seconds: float
    default: Config
    gain: Ratio | None
    """How many times as fast the winner is as the default, if it is another config and the default is right."""
    exhaustive: bool
    trials: list[Trial] = field(default_factory=list)
    """Those of earlier runs included."""

    def __repr__(self) -> str:
        outcome = (
            "the default"
            if self.config == self.default
            else f"{self.gain} the default"
            if self.gain
            else "THE DEFAULT FAILED"
        )
        lines = [
            f"{self.op} {self.problem}: {duration(self.seconds)}, {outcome}, "
            f"from {'all ' * self.exhaustive}{len(self.trials)} configs",
            f"  config={self.config}",
        ]
        dropped = [trial for trial in self.trials if trial.fault]
        kinds = Counter(re.sub(r"[\d.]+(e[-+]\d+)?", "", trial.fault or "") for trial in dropped)
        for trial in dropped:
            if alike := kinds.pop(re.sub(r"[\d.]+(e[-+]\d+)?", "", trial.fault or ""), 0):
                lines.append(f"  dropped {trial.config}{f' and {alike - 1} more' * (alike > 1)}: {trial.fault}")
        return "\n".join(lines)


def _neighbours_winners(op: Op, wanted: store.Entry) -> Iterator[Config]:
    """Stored winners of this op, those of the most similar problems first. Stale ones are worth a trial too."""

    def distance(entry: store.Entry) -> tuple[float, bool]:
        words, sizes = zip(
            *((re.sub(r"\d+", "", key), re.findall(r"\d+", key)) for key in (entry.problem, wanted.problem)),
            strict=True,
        )
        gaps = (abs(math.log((1 + int(x)) / (1 + int(y)))) for x, y in zip(*sizes, strict=False))
        return sum(gaps) + 3 * (words[0] != words[1]), entry.gpu != wanted.gpu

    tables = [store.table(path) for path in (store.user_file(), *op.shipped_files)]
    entries = [entry for table in tables for (name, _), group in table.items() if name == op.name for entry in group]
    for entry in sorted(entries, key=distance):
        with suppress(ConfigError):
            yield op.space.config(entry.config)


def _winner(op: Op, default: Config, samples: dict[Config, Samples]) -> tuple[Config, Ratio | None]:
    winner = min(samples, key=lambda config: samples[config].median(op.clock))
    if default not in samples or winner == default:
        return winner, None
    gain = speedup(samples[winner].on(op.clock), samples[default].on(op.clock), confidence=0.99)
    return (winner, gain) if gain.low >= LEAST_GAIN else (default, None)


def _search(
    op: Op, call: Call, budget: float, trials: Trials, started: float, report: Callable[[float, str], None]
) -> Tuned:
    from rooftune.search.strategy import Search

    described, journal = op.describe(call), Journal(op, call)
    default = op.default_config(described)

    def valid(config: Config) -> bool:
        return op.refusal(config, described) is None

    known = {trial.config: trial for trial in journal.read() if valid(trial.config) and not trial.may_pass_later}
    right: dict[Config, float] = {}
    """Only what was checked on this call's data can win."""
    earlier = sorted((config for config in known if not known[config].fault), key=lambda config: known[config].seconds)
    borrowed = dict.fromkeys(filter(valid, itertools.islice(_neighbours_winners(op, journal.entry), 50)))
    start = [*earlier[:FINALISTS], *[config for config in borrowed if config not in known][:3]]
    search = Search(op.space, valid, (config for config in start if config != default), seed=len(known))
    for trial in known.values():
        search.tell(trial.config, trial.seconds)

    def note(trial: Trial) -> None:
        journal.append(trial)
        search.tell(trial.config, trial.seconds)
        known[trial.config] = trial
        right.pop(trial.config, None)
        if not trial.fault:
            right[trial.config] = trial.seconds
        best = f", best {duration(min(right.values()))}" if right else ""
        report((time.monotonic() - started) / budget, f"{len(known)} configs{best}")

    for trial in trials.run(iter([default, None]).__next__, math.inf, essential=True):
        note(trial)
    # Starting up may take a quarter of the budget at the most: a short search is still a search.
    race_seconds = min(1.5, budget / 10)
    deadline = max(started + budget, time.monotonic() + 0.75 * budget) - race_seconds
    for trial in trials.run(search.ask, deadline):
        note(trial)
    exhaustive = search.listed is not None and len(known) >= len(search.listed)

    samples: dict[Config, Samples] = {}
    while right and not samples:
        finalists = dict.fromkeys([*({default} & right.keys()), *sorted(right, key=right.__getitem__)[:FINALISTS]])
        for config, outcome in trials.race(list(finalists), race_seconds).items():
            if isinstance(outcome, str):
                note(Trial(config, fault=f"when checked again, {outcome}"))
            else:
                samples[config] = outcome
    if not samples:
        raise TuningError(
            f"none of {len(known)} configs of {op.name} was right. The default, {default}: {known[default].fault}"
        )

    winner, gain = _winner(op, default, samples)
    seconds = {config: times.median(op.clock) for config, times in samples.items()}
    store.save(
        replace(
            journal.entry,
            config=op.space.plain(winner),
            source=op.digest,
            seconds=seconds[winner],
            default_seconds=seconds.get(default),
            date=datetime.date.today().isoformat(),
        )
    )
    return Tuned(
        op.name, journal.entry.problem, winner, seconds[winner], default, gain, exhaustive, list(known.values())
    )


def tune_call(
    op: Op,
    call: Call,
    budget: float,
    worker: Worker,
    report: Callable[[float, str], None],
    others: Mapping[str, Call] | None = None,
) -> Tuned:
    """Tune one call in this worker, which is left running and empty. The winner must be right for `others` too."""
    if not 0 < budget < math.inf:
        raise ValueError(f"budget is a number of seconds above 0; got {budget!r}")
    started, gpu = time.monotonic(), gpu_of(device_of(call))
    if gpu is None and op.folder:
        raise ValueError(f"{op.name} runs no kernel of its own on CPU arrays, so there is nothing to tune")
    if gpu and capture_id(gpu.index):
        raise RuntimeError("nothing can be tuned during CUDA graph capture")
    vars(op).pop("digest", None)  # in a notebook, a helper may have been defined again
    try:
        with without_tuning(), tempfile.TemporaryDirectory(prefix="rooftune-") as folder:
            worker.start()
            try:
                transport.send(op, {"": call, **(others or {})}, Path(folder, "problem"))
            except OSError as error:
                raise WorkerError(f"its arguments could not be written to {folder}: {error.strerror}") from error
            torch.cuda.empty_cache()
            tuned = _search(op, call, budget, Trials(worker, op, Path(folder, "problem"), budget), started, report)
        worker.send("load")
        worker.receive(10)
        return tuned
    except BaseException:
        worker.stop()
        raise


def _tune_with_progress(op: Op, call: Call, budget: float, worker: Worker) -> Tuned:
    with Steps(1) as steps:
        steps.begin(f"tuning {op.name} {op.entry(call, {}).problem}")
        return tune_call(op, call, budget, worker, steps.advance)


def tune(op: Any, /, *args: Any, budget: float = DEFAULT_BUDGET, **kwargs: Any) -> Tuned:
    """Search for about `budget` seconds for the fastest right config for `op(*args, **kwargs)`, and store it.

    Candidates run in another process, on copies. A search that was stopped goes on where it was.
    """
    found, call = resolve(op, Call(*args, **kwargs))
    if not (torch.cuda.is_available() or found.folder or runs_on_cpu(found, lambda: call)):
        raise ValueError(f"there is no GPU here to tune {found.name} on; `rooftune check` works without one")
    with new_worker() as worker:
        tuned = _tune_with_progress(found, call, budget, worker)
    if hasattr(op, "take_tuned_config"):  # a plan has resolved its config already
        op.take_tuned_config()
    return tuned


@contextmanager
def tuning(budget: float = DEFAULT_BUDGET) -> Iterator[None]:
    """Tune each problem met inside that has no tuned config yet, for about `budget` seconds each."""
    met, process, turn = set(), os.getpid(), threading.Lock()

    def tune_once(op: Op, call: Call) -> None:
        key = *op.entry(call, {}).key, op.digest
        if os.getpid() != process or (op.folder and not gpu_of(device_of(call))):  # a fork cannot share the worker
            return
        with turn:
            try:
                if key not in met:
                    met.add(key)
                    _tune_with_progress(op, call, budget, worker)
            except (torch.OutOfMemoryError, WorkerError) as error:
                warnings.warn(f"{op.name} {key[1]} was not tuned: {error}", stacklevel=2)

    with new_worker() as worker:
        token = on_missing_entry.set(tune_once)
        clear_cache()  # cached plans would never ask
        try:
            yield
        finally:
            on_missing_entry.reset(token)
