"""The process that holds one revision. A request names a method of `Bench` and its arguments.

The answer is ("done", value) or ("failed", text).
"""

import hashlib
import os
import sys
from collections.abc import Callable, Mapping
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
from rooftune.core.space import ConfigError
from rooftune.measure import provenance
from rooftune.measure.benchmark import add_code, checked, measure, unchecked
from rooftune.measure.checker import describe_error, runs_on_cpu
from rooftune.measure.contender import Contender
from rooftune.measure.inputs import build, rotation
from rooftune.measure.jobs import Key, jobs
from rooftune.measure.result import Result
from rooftune.measure.supervisor import serve_parent
from rooftune.measure.timer import Runner, Samples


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
        self.open: tuple[Op, Call, Mapping[str, Any] | None] | None = None
        self.seen: set[str] = set()
        self.runner: Runner | None = None

    def load(self, targets: list[str], patterns: list[str], sizes: list[str]) -> tuple[list[Key], provenance.Facts]:
        for _, op, cases in jobs(targets, patterns, sizes, strict=False):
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
        """The repository's files that were imported since the last call. None may be from the user's own tree."""
        skipped, found = ("rooftune.measure", "rooftune.track", "__main__", "__mp_main__"), {}
        for name in sys.modules.keys() - self.seen:
            self.seen.add(name)
            file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
            if name.startswith(skipped) or not isinstance(file, str) or not Path(file).is_file():
                continue
            if self.redirect.moved(file) != file:
                raise UsageError(f"it loaded {file} from the working tree, by its full path, and not its own copy")
            if (path := Path(file).resolve()).is_relative_to(self.redirect.copy):
                found[path.relative_to(self.redirect.copy).as_posix()] = _blob_hash(path)
        return found

    def check(self, key: Key, config: Mapping[str, Any] | None) -> tuple[Result, bool]:
        """The case's result so far, and whether it is ready for its turns."""
        self.release()
        op, case = self.cases[key]
        if key in self.untimed:
            with pretend(H100):
                result = unchecked(op, call := build(case), key[1], config)
            add_code(result, op, call, config, compile_for=H100)
        elif (result := checked(op, call := build(case), key[1], config)[0]).ok:
            add_code(result, op, call, config)
            self.open = op, call, config
        torch.cuda.empty_cache()  # the other side needs room for its check
        return _portable(op, result), self.open is not None

    def takes(self, config: Mapping[str, Any]) -> bool:
        """Whether this config is valid for the open case."""
        assert self.open is not None
        op, call, _ = self.open
        try:
            return op.space.plain(op.choose(call, config).config) == config
        except ConfigError:
            return False

    def warm_up(self) -> tuple[int, bool]:
        """Returns the calls that would fill a turn, and whether one is long enough to hide its launch."""
        assert self.open is not None
        op, call, config = self.open
        device = device_of(call)
        gpu = gpu_of(device)
        copies = rotation(call, gpu.l2_bytes if gpu else 0)
        call = copies[0]
        self.open = op, call, config  # which frees the original: the other side needs the room
        torch.cuda.empty_cache()
        self.runner = Runner(Contender.of_op(op, call, config).start(copies)[""].run, device)
        return self.runner.calls, self.runner.long

    def turn(self, calls: int, long: bool) -> float:
        assert self.runner is not None and self.open is not None
        clock = self.open[0].clock
        self.runner.calls, self.runner.long = calls, long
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
            return self.check(key, None)[0]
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
        except Exception as error:
            connection.send(("failed", str(error) if isinstance(error, UsageError) else describe_error(error)))


if __name__ == "__main__":
    serve_parent(lambda connection: serve(connection, globals()["redirect"]))
