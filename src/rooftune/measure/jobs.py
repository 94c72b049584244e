"""The ops and cases that a command line asks for."""

from collections.abc import Callable
from typing import Any, NamedTuple

from rooftune.core.loading import UsageError, builtin_ops, load, matches, select_cases
from rooftune.core.op import Op

Key = tuple[str, str]
"""An op's name and a case's."""


class Job(NamedTuple):
    target: str
    op: Op
    cases: dict[str, Callable[[], Any]]


def jobs(
    targets: list[str] | None,
    patterns: list[str] | None,
    sizes: list[str] | None,
    small: bool = False,
    strict: bool = True,
) -> list[Job]:
    """The ops and cases that a command line asks for.

    `small` prefers an op's checks to its benchmark cases. With `strict`, each pattern must match some case.
    """
    if sizes and not targets:
        raise UsageError("--size needs an op to go with it, as in: rooftune bench gemm --size 1000x2000x512")
    found = []
    for target in targets or [op.name for op in builtin_ops()]:
        for op in load(target):
            declared = (op.checks or op.cases) if small else (op.cases or op.checks)
            if not declared and not sizes:
                raise UsageError(f"{op.name} has no cases; add cases={{name: function that returns the arguments}}")
            declared = op.cases | op.checks if small and patterns else declared
            found.append(Job(target, op, select_cases(op, declared, patterns or (), sizes or ())))
    unmatched = [x for x in patterns or () if not any(matches(name, [x]) for job in found for name in job.cases)]
    if unmatched and (strict or not any(job.cases for job in found)):
        raise UsageError(f"no case matches {' or '.join(unmatched)}; `rooftune bench --list` shows them")
    return [job for job in found if job.cases]
