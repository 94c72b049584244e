"""`explain`: which config a call uses, why, and what limits it. It needs no hardware counters."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from rich.console import Group, RenderableType
from rich.text import Text

from rooftune.core import toolchain
from rooftune.core.arrays import device_of
from rooftune.core.declaration import Call
from rooftune.core.gpu import H100, gpu_of
from rooftune.core.loading import UsageError
from rooftune.core.op import Op, own_config, resolve, without_tuning
from rooftune.core.space import Config
from rooftune.measure.benchmark import measure
from rooftune.measure.contender import Contender
from rooftune.measure.inputs import private_copy
from rooftune.measure.occupancy import KernelUse, kernel_use
from rooftune.measure.result import OURS
from rooftune.measure.table import as_text, duration, plain_table
from rooftune.search.journal import Journal

LAUNCH_SECONDS = 2e-6
"""What the GPU needs for a launch that does nothing."""


@dataclass(repr=False)
class Explanation:
    op: str
    problem: str
    config: Config
    source: str
    gpu: str
    kernels: list[KernelUse]
    seconds: float | None = None
    roof_share: float | None = None
    bound: str | None = None
    """memory, arithmetic or launch"""
    importance: dict[str, float] = field(default_factory=dict)
    """After tuning: each parameter's share in the spread of the trials' times."""
    notes: list[str] = field(default_factory=list)
    fault: str | None = None

    def __rich__(self) -> RenderableType:
        lines = [f"{self.op} {self.problem}, on {self.gpu}", f"config={self.config}", f"from: {self.source}"]
        if self.seconds is not None:
            share = "" if self.roof_share is None else f", {self.roof_share:.0%} of the roof"
            lines.append(f"time: {duration(self.seconds)}{share}{f', bound by {self.bound}' if self.bound else ''}")
        if self.importance:
            lines.append(
                "what mattered in tuning: " + ", ".join(f"{name} {x:.0%}" for name, x in self.importance.items())
            )
        headers = (
            "kernel",
            "limited by",
            "programs",
            "warps",
            "registers",
            "spills",
            "shared",
            "per SM",
            "occupancy",
            "waves",
            "idle SMs",
        )
        rows = (
            [
                k.name,
                k.limited_by,
                str(k.programs),
                str(k.warps),
                str(k.registers),
                f"{k.spill_bytes} B",
                f"{k.shared_bytes / 1024:.1f} KiB",
                str(k.resident),
                f"{k.occupancy:.0%}",
                f"{k.waves:.2f}",
                str(k.idle_sms),
            ]
            for k in self.kernels
        )
        return Group(
            *map(Text, lines), *[plain_table(headers, rows, left=2)] * bool(self.kernels), *map(Text, self.notes)
        )

    def __repr__(self) -> str:
        return as_text(self.__rich__())


def _importance(op: Op, call: Call) -> dict[str, float]:
    trials = [trial for trial in Journal(op, call).read() if not trial.fault]
    if len(trials) < 4:
        return {}
    from sklearn.ensemble import ExtraTreesRegressor

    positions = [[values.index(trial.config[name]) for name, values in op.space.parameters.items()] for trial in trials]
    forest = ExtraTreesRegressor(random_state=0).fit(positions, np.log([trial.seconds for trial in trials]))
    shares = zip(op.space.parameters, map(float, forest.feature_importances_), strict=True)
    return dict(sorted(shares, key=lambda share: -share[1]))


def _warnings(kernels: list[KernelUse], sms: int) -> list[str]:
    notes = []
    for kernel in kernels:
        if not kernel.resident:
            notes.append(f"{kernel.name} cannot run: one program needs more {kernel.limited_by} than an SM has.")
        if kernel.spill_bytes:
            notes.append(
                f"{kernel.name} spills {kernel.spill_bytes} bytes a thread: try a smaller block or more warps."
            )
        if kernel.waves < 4 and kernel.idle_sms > sms // 4:
            notes.append(f"{kernel.name} leaves {kernel.idle_sms} of {sms} SMs idle in its last wave.")
    return notes


def explain_call(op: Op, call: Call, config: Mapping[str, Any] | None = None) -> Explanation:
    gpu = gpu_of(device_of(call))
    with toolchain.record_launches(compile_for=None if gpu else H100) as launches:
        choice, problem = op.choose(call, config), op.entry(call, {}).problem
        try:
            Contender.of_op(op, call, choice.config).once(private_copy(call))
        except Exception as error:
            raise UsageError(f"{op.name} fails with {choice.config}: {type(error).__name__}: {error}") from error
    card = gpu or H100
    kernels = list(dict.fromkeys(kernel_use(launch, card) for launch in launches))
    where = gpu.name if gpu else f"{card.name}, as there is no GPU here" if kernels else "the CPU"
    found = Explanation(op.name, problem, *choice, where, kernels, notes=_warnings(kernels, card.sms))
    if gpu or not (kernels or op.folder):
        found.config, found.source = op.choose(call, config)  # CPU code is tuned for the CPU, not for a pretended card
        found.importance = _importance(op, call)
        result = measure(op, call, config=config, seconds=0.2, peers=())
        found.seconds, found.fault = result.seconds, result.fault
        if result.fault:
            found.notes.append(f"The result is WRONG, so it has no time: {result.fault}")
        elif result.roof and result.seconds:
            samples = result.timings[OURS].samples
            overhead = max(statistics.median(samples.host), LAUNCH_SECONDS * max(1, len(launches)))
            found.roof_share = result.roof_share()
            found.bound = (
                "launch" if overhead > max(result.roof.seconds, samples.median("device") / 2) else result.roof.bound
            )
        elif gpu:
            found.notes.append("Declare cost= to see the share of the roof, and what bounds it.")
    if gpu and not kernels:
        found.notes.append("It launches no Triton kernel, so registers and occupancy are not known.")
    return found


def explain(op: Any, /, *args: Any, config: Mapping[str, Any] | None = None, **kwargs: Any) -> Explanation:
    """The config that `op(*args, **kwargs)` uses, where it came from, and what limits it. Works on copies."""
    with without_tuning(), torch.no_grad():
        return explain_call(*resolve(op, Call(*args, **kwargs)), own_config(op, config))
