"""From samples to a verdict, and what differs between two results."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rooftune.core.toolchain import Resources
from rooftune.measure.provenance import HARDWARE, TOOLCHAIN, Facts
from rooftune.measure.record import Run
from rooftune.measure.result import OURS, Result
from rooftune.measure.stats import Ratio
from rooftune.measure.table import duration

FASTER, SLOWER, SAME, NOISY = "faster", "slower", "same", "too noisy"
WRONG, FIXED, ADDED, REMOVED, OTHER_CASE, UNTIMED = "wrong", "fixed", "added", "removed", "case changed", "not timed"

RISK = 0.01
"""The chance that any interval of a whole comparison misses its true value."""
THRESHOLD = 0.02


@dataclass
class Change:
    """One case, before and after."""

    op: str
    case: str
    verdict: str
    time: Ratio | None = None
    """The time after over the time before."""
    before: float | None = None
    after: float | None = None
    differences: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{self.op} {self.case}"

    @property
    def regressed(self) -> bool:
        return self.verdict in (SLOWER, WRONG)


@dataclass
class Comparison:
    before: Run
    after: Run
    threshold: float
    changes: list[Change]
    notes: list[str] = field(default_factory=list)


def verdict_on(time: Ratio, threshold: float) -> str:
    """An alarm needs the whole interval beyond half the threshold. "Same" needs it inside the threshold."""
    alarm = math.sqrt(1 + threshold)
    if time.low > alarm:
        return SLOWER
    if time.high < 1 / alarm:
        return FASTER
    return SAME if 1 / (1 + threshold) < time.low and time.high < 1 + threshold else NOISY


def hull(estimates: Sequence[Ratio]) -> Ratio:
    """An interval that holds the truth if any of these does."""
    value = math.prod(x.value for x in estimates) ** (1 / len(estimates))
    return Ratio(value, min(x.low for x in estimates), max(x.high for x in estimates))


def without_timing(before: Result | None, after: Result | None) -> str | None:
    """The verdict, where no time can bear on it. A wrong result outranks all else."""
    if after is None:
        return REMOVED
    if after.fault:
        return UNTIMED if after.out_of_memory else WRONG
    if before is None:
        return ADDED
    if before.fault:
        return UNTIMED if before.out_of_memory else FIXED
    return OTHER_CASE if before.arguments != after.arguments else None


def _kernel_differences(before: Resources, after: Resources) -> Iterator[str]:
    counts = [
        ("registers", "registers"),
        ("spilled bytes", "spill_bytes"),
        ("shared bytes", "shared_bytes"),
        ("warps", "warps"),
    ]
    for label, name in counts:
        if getattr(before, name) != getattr(after, name):
            yield f"{label} {getattr(before, name)} → {getattr(after, name)}"
    moved = Counter(after.instructions)
    moved.subtract(before.instructions)
    if largest := sorted((x for x in moved.items() if x[1]), key=lambda x: (-abs(x[1]), x[0]))[:4]:
        kinds = ", ".join(f"{name} {count:+}" for name, count in largest)
        yield f"instructions {before.instructions.total()} → {after.instructions.total()} ({kinds})"


def _numbered(kernels: Sequence[Resources]) -> dict[tuple[str, int], Resources]:
    """One source may be compiled in several forms."""
    names = [kernel.name for kernel in kernels]
    return {(kernel.name, names[:place].count(kernel.name)): kernel for place, kernel in enumerate(kernels)}


def differences(before: Result | None, after: Result | None) -> list[str]:
    if before is None or after is None or before.fault or after.fault:
        return [f"{when}: {x.fault}" for when, x in (("before", before), ("after", after)) if x and x.fault]
    found = ["code: its source"] if before.digest and after.digest and before.digest != after.digest else []
    if before.arguments != after.arguments:
        found.append(f"arguments: {before.arguments} → {after.arguments}")
    if before.config != after.config:
        names = [
            name for name in {**before.config, **after.config} if before.config.get(name) != after.config.get(name)
        ]
        values = ", ".join(f"{name} {before.config.get(name)} → {after.config.get(name)}" for name in names)
        sources = f" (from {before.source} → {after.source})" * (before.source != after.source)
        found.append(f"config: {values}{sources}")
    hosts = [x.timings[OURS].samples.host for x in (before, after) if x.timings]
    if len(hosts) == 2 and all(hosts):
        first, second = map(statistics.median, hosts)
        if max(first, second) > 1.5 * min(first, second) + 2e-6:  # the device's clock does not see it
            found.append(f"host time {duration(first)} → {duration(second)}")
    old, new = _numbered(before.kernels), _numbered(after.kernels)
    for key in {**old, **new} if before.digest and after.digest else ():
        if key not in old or key not in new:
            found.append(f"kernel {key[0]}: {'new' if key in new else 'gone'}")
        elif changed := ", ".join(_kernel_differences(old[key], new[key])):
            found.append(f"kernel {key[0]}: {changed}")
    return found


def changed_facts(before: Facts, after: Facts, names: Sequence[str]) -> str:
    """Of those that both sides know."""
    known = (name for name in names if name in before and name in after)
    return ", ".join(f"{name} {before[name]} → {after[name]}" for name in known if before[name] != after[name])


def circumstances(before: Run, after: Run) -> list[str]:
    """Whether the code, the toolchain and the machine changed."""
    old, new = before.code, after.code
    if old is None or new is None:
        code = "not known"
    elif old.loaded is not None and new.loaded is not None:
        files = [name for name in sorted({*old.loaded, *new.loaded}) if old.loaded.get(name) != new.loaded.get(name)]
        listed = ", ".join(files[:6]) + f" and {len(files) - 6} more" * (len(files) > 6)
        elsewhere = "; any change is in other files" * (old.commit != new.commit or old.modified or new.modified)
        code = f"changed in {listed}" if files else f"the same in all {len(new.loaded)} imported files{elsewhere}"
    else:
        code = "the same" if old.commit == new.commit and not (old.modified or new.modified) else f"{old} → {new}"
    return [
        f"Code: {code}",
        f"Toolchain: {changed_facts(before.machine, after.machine, TOOLCHAIN) or 'the same'}",
        f"Machine: {changed_facts(before.machine, after.machine, HARDWARE) or 'the same'}",
    ]


def change(before: Result | None, after: Result | None, verdict: str, time: Ratio | None = None) -> Change:
    known = after or before
    assert known is not None
    old, new = (x.seconds if x else None for x in (before, after))
    return Change(known.op, known.case, verdict, time, old, new, differences(before, after))
