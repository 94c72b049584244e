"""The process that holds one revision. A request names a method of `Bench` and its arguments.

The answer is ("done", value), ("refused", text) for bad usage, or ("failed", text).
"""

import hashlib
import os
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from rooftune.core.arrays import device_of
from rooftune.core.cache import clear_cache
from rooftune.core.declaration import Call
from rooftune.core.gpu import H100, gpu_of, pretend
from rooftune.core.loading import UsageError
from rooftune.core.op import Op
from rooftune.measure import provenance
from rooftune.measure.benchmark import add_code, checked, measure, unchecked
from rooftune.measure.checker import describe_error, runs_on_cpu
from rooftune.measure.contender import Contender
from rooftune.measure.inputs import build, rotation
from rooftune.measure.jobs import jobs
from rooftune.measure.result import Result
from rooftune.measure.supervisor import serve_parent
from rooftune.measure.timer import Runner, Samples

Key = tuple[str, str]
"""An op's name and a case's."""


def _blob_hash(file: Path) -> str:
    content = file.read_bytes()
    return hashlib.sha1(b"blob %d\0" % len(content) + content, usedforsecurity=False).hexdigest()


def _move_to_first_core() -> None:
    """Cores differ in speed and in load, so both sides start each turn on the same one. No thread stays bound to it."""
    if hasattr(os, "sched_setaffinity"):
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {min(allowed)})
        os.sched_setaffinity(0, allowed)


def _portable(op: Op, result: Result) -> Result:
    """The values of a config may be objects that only this revision has."""
    result.config = op.space.plain(op.space.config(result.config))
    for timing in result.timings.values():
        timing.setting = {name: str(value) for name, value in timing.setting.items()}
    return result


class Bench:
    def __init__(self, redirect: Any) -> None:
        self.redirect = redirect
        self.cases: dict[Key, tuple[Op, Callable[[], Any]]] = {}
        self.untimed: set[Key] = set()
        self.open: tuple[Op, Call] | None = None
        self.runner: Runner | None = None

    def load(self, targets: list[str], patterns: list[str], sizes: list[str]) -> tuple[list[Key], provenance.Facts]:
        for _, op, cases in jobs(
            [self.redirect.moved(x) if Path(x).is_absolute() else x for x in targets], patterns, sizes
        ):
            if op.folder and not op.folder.is_relative_to(self.redirect.copy):
                raise UsageError(f"{op.name} is rooftune's own, and this is another repository; name a file of its ops")
            timed = torch.cuda.is_available() or runs_on_cpu(op, next(iter(cases.values())))
            if not (timed or patterns or sizes):
                cases = op.checks or cases
            if twice := [name for name in cases if (op.name, name) in self.cases]:
                raise UsageError(f"two ops named {op.name} have the case {twice[0]}; give one another name=")
            self.cases |= {(op.name, name): (op, case) for name, case in cases.items()}
            self.untimed |= {(op.name, name) for name in cases if not timed}
        return list(self.cases), provenance.machine()

    def loaded(self) -> dict[str, str]:
        """The repository's files that were imported. None may have come from the user's own tree."""
        skipped, found = ("rooftune.measure", "rooftune.track", "__main__", "__mp_main__"), {}
        for name, module in list(sys.modules.items()):
            file = vars(module).get("__file__") if hasattr(module, "__dict__") else None
            if name.startswith(skipped) or not isinstance(file, str) or not Path(file).is_file():
                continue
            if self.redirect.is_in_tree(file):
                raise UsageError(
                    f"it loaded {file} from the working tree, and not its own copy; import by a relative path"
                )
            if (path := Path(file).resolve()).is_relative_to(self.redirect.copy):
                found[path.relative_to(self.redirect.copy).as_posix()] = _blob_hash(path)
        return dict(sorted(found.items()))

    def check(self, key: Key) -> tuple[Result, bool]:
        """The case's result so far, and whether it is ready for its turns."""
        self.release()
        op, case = self.cases[key]
        if key in self.untimed:
            with pretend(H100):
                result = unchecked(op, call := build(case), key[1], None)
            add_code(result, op, call, None, compile_for=H100)
        elif (result := checked(op, call := build(case), key[1], None)[0]).ok:
            add_code(result, op, call, None)
            self.open = op, call
        return _portable(op, result), self.open is not None

    def warm_up(self) -> int:
        """Returns the calls that would fill a turn."""
        assert self.open is not None
        op, call = self.open
        device = device_of(call)
        gpu = gpu_of(device)
        copies = rotation(call, gpu.l2_bytes if gpu else 0)
        self.runner = Runner(Contender.of_op(op, call, None).start(copies)[""].run, device)
        return self.runner.calls

    def turn(self, calls: int) -> float:
        assert self.runner is not None and self.open is not None
        clock = self.open[0].clock
        self.runner.calls = calls
        _move_to_first_core()
        self.runner.turn(wall=clock == "wall")
        return self.runner.samples.on(clock)[-1]

    def release(self) -> Samples | None:
        """Let go of the case, and return the samples of its turns."""
        samples = self.runner.samples if self.runner else None
        self.open = self.runner = None
        clear_cache()
        torch.cuda.empty_cache()
        return samples

    def beside_peers(self, key: Key, seconds: float) -> Result:
        if key in self.untimed:
            return self.check(key)[0]
        op, case = self.cases[key]
        result = measure(op, build(case), key[1], seconds=seconds, parts=False, inspect=True)
        self.release()
        return _portable(op, result)


def serve(connection: Connection, redirect: Any) -> None:
    bench = Bench(redirect)
    while True:
        request, *arguments = connection.recv()
        try:
            connection.send(("done", getattr(bench, request)(*arguments)))
        except UsageError as error:
            connection.send(("refused", str(error)))
        except Exception as error:
            connection.send(("failed", describe_error(error)))


if __name__ == "__main__":
    serve_parent(lambda connection: serve(connection, globals()["redirect"]))
