"""What is known of one case after it has been checked and timed."""

import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rooftune.core.declaration import Cost
from rooftune.core.toolchain import Resources
from rooftune.measure.roofs import Roof
from rooftune.measure.stats import Ratio, speedup
from rooftune.measure.timer import Samples

OURS = "rooftune"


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
    config: Mapping[str, Any]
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
    arguments: str = ""
    """Their types and sizes."""
    digest: str = ""
    """Of the op's source. Like the kernels, only for a record."""
    kernels: list[Resources] = field(default_factory=list)
    """The Triton kernels that it launches."""

    @property
    def name(self) -> str:
        return f"{self.op} {self.case}"

    @property
    def group(self) -> str:
        """The op, and the case's name up to its last slash."""
        return f"{self.op} {self.case.rpartition('/')[0]}".strip()

    @property
    def ok(self) -> bool:
        return self.fault is None

    @property
    def out_of_memory(self) -> bool:
        """Then it has a fault, but nothing is known against it."""
        return "OutOfMemory" in (self.fault or "")

    @property
    def seconds(self) -> float | None:
        """Our median time on the op's clock."""
        return self.timings[OURS].samples.median(self.clock) if self.timings else None

    def roof_share(self, contender: str = OURS) -> float | None:
        """The least possible time over the measured one."""
        timing = self.timings.get(contender)
        return self.roof.seconds / timing.samples.median(self.clock) if self.roof and timing else None

    @property
    def peers(self) -> list[str]:
        """Those that were timed, the fastest first."""
        ratios = self.ratios
        return sorted(ratios, key=ratios.__getitem__)

    @property
    def ratios(self) -> dict[str, Ratio]:
        """How many times as fast we are as each peer."""
        return {name: self.ratio_to(name) for name in self.timings if name != OURS}

    @property
    def ratio(self) -> Ratio | None:
        """The ratio to the fastest peer."""
        return self.best_ratio()

    def best_ratio(self, part: str = "") -> Ratio | None:
        """The ratio to the peer that is fastest at this part, or at the whole."""
        names = [name for name, timing in self.timings.items() if name != OURS and (not part or part in timing.parts)]
        return min((self.ratio_to(name, part) for name in names), default=None)

    def ratio_to(self, peer: str, part: str = "") -> Ratio:
        ours, theirs = (x.parts[part] if part else x.samples for x in (self.timings[OURS], self.timings[peer]))
        return speedup(ours.on(self.clock), theirs.on(self.clock))

    def __repr__(self) -> str:
        from rooftune.measure.table import as_text, results_table

        return as_text(results_table([self]))


def grouped(results: Iterable[Result]) -> dict[str, list[Result]]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(result.group, []).append(result)
    return groups


def mean_and_worst(results: Iterable[Result], part: str = "") -> tuple[float, float] | None:
    """The geometric mean and the least of the ratios to the fastest peers."""
    ratios = [ratio.value for result in results if (ratio := result.best_ratio(part))]
    return (statistics.geometric_mean(ratios), min(ratios)) if ratios else None
