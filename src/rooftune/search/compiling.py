"""Compiling candidates in parallel, inside a worker.

When a trial reaches a kernel that is not compiled yet, the worker forks. The child compiles it and never touches
the GPU, and the trial is put aside until the child is done. So an op needs no compile step of its own, a crash or a
hang of the compiler costs one child, and a child starts in milliseconds with everything imported.
"""

import os
import pickle
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any, NamedTuple
from unittest import mock

from rooftune.core import toolchain
from rooftune.measure.checker import describe_error


class Pending(BaseException):
    """Unwinds a trial whose kernel is being compiled. An op's own `except Exception` must not catch it."""

    def __init__(self, key: Hashable) -> None:
        self.key = key


class CompilerError(Exception):
    """The compiler refused a kernel, crashed or ran out of time."""


class _Child(NamedTuple):
    process: int
    answer: IO[bytes]
    started: float


class Compilers:
    def __init__(self) -> None:
        self.children: dict[Hashable, _Child] = {}
        self.finished: dict[Hashable, tuple[str | None, Any]] = {}
        self.slowest = 0.0

    def __call__(self, key: Hashable, compile: Callable[[], Any]) -> Any:
        """What `compile` returned in its child. Until it has, raises `Pending`."""
        if key in self.finished:
            fault, result = self.finished[key]
            if fault:
                raise CompilerError(fault)
            return result
        if key not in self.children:
            answer = tempfile.TemporaryFile()  # noqa: SIM115  (closed when the child is collected)
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                process = os.fork()
            if process == 0:
                _compile_and_exit(compile, answer)
            self.children[key] = _Child(process, answer, time.monotonic())
        raise Pending(key)

    def collect(self, limit: float) -> None:
        """Take the answers of the children that are done, and stop those that are over the time limit."""
        limit = max(limit, 3 * self.slowest)
        for key, child in list(self.children.items()):
            age = time.monotonic() - child.started
            if age > limit:
                os.kill(child.process, signal.SIGKILL)
            done, status = os.waitpid(child.process, 0 if age > limit else os.WNOHANG)
            if not done:
                continue
            with self.children.pop(key).answer as answer:
                answer.seek(0)
                if status == 0:
                    self.finished[key], self.slowest = pickle.load(answer), max(self.slowest, age)
                else:
                    self.finished[key] = f"it did not finish in {limit:.0f} s" if age > limit else "it crashed", None

    def cancel(self) -> None:
        for child in self.children.values():
            os.kill(child.process, signal.SIGKILL)
            os.waitpid(child.process, 0)
            child.answer.close()
        self.children.clear()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Send Triton's and CuPy's compilations here."""
        with ExitStack() as stack:
            stack.enter_context(toolchain.compile_through(self))
            if program := getattr(sys.modules.get("cupy.cuda.compiler"), "_NVRTCProgram", None):
                compile_program = program.compile

                def compile_in_child(source: Any, options: Any = (), log: Any = None) -> Any:
                    key = source.src, source.method, tuple(options), tuple(source.name_expressions or ())
                    return self(key, lambda: compile_program(source, options, log))

                stack.enter_context(mock.patch.object(program, "compile", compile_in_child))
            yield


def _compile_and_exit(compile: Callable[[], Any], answer: IO[bytes]) -> None:
    status = 1
    outcome: tuple[str | None, Any]
    try:
        os.nice(10)  # the worker's own launches come first
        try:
            outcome = None, compile()
        except Exception as error:
            outcome = describe_error(error), None
        pickle.dump(outcome, answer)
        answer.flush()
        status = 0
    finally:
        os._exit(status)
