"""`check`: run configs against the reference, on the GPU or, without one, in the interpreter and the compiler."""

import json
import linecache
import os
import random
import re
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from rooftune.core import toolchain
from rooftune.core.declaration import Call
from rooftune.core.gpu import H100, INTERPRETER, pretend
from rooftune.core.keys import is_installed
from rooftune.core.loading import load
from rooftune.core.op import Op
from rooftune.core.space import Config
from rooftune.measure.accuracy import Judge
from rooftune.measure.contender import Contender
from rooftune.measure.inputs import build, private_copy

Cases = Mapping[str, Callable[[], Any]]

MOST_INTERPRETED_PROGRAMS = 5000
"""The interpreter takes about a millisecond for the smallest program."""
_NOT_RUN = "its kernels were compiled and not run, so host code that reads their results may fail"
_TOO_LARGE = "too large for the interpreter: declare a small case in checks="
_LEAVE_DEVICE_OUT = "There is no GPU here: to be checked on CPU arrays, the op and its cases must not ask for CUDA"


@dataclass
class Checked:
    op: str
    case: str
    config: dict[str, Any]
    how: str
    """ran, interpreted, compiled or skipped"""
    error: float | None = None
    fault: str | None = None
    note: str = ""


def _place(error: BaseException) -> str:
    """The last line of the user's code that an exception came through, or the line that did not compile."""
    source, node = getattr(error, "src", None), getattr(error, "node", None)
    if isinstance(source, str) and hasattr(node, "lineno"):
        return f" (at `{source.splitlines()[node.lineno - 1].strip()}`)"  # type: ignore[union-attr]
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        name, file = frame.f_globals.get("__name__", ""), frame.f_code.co_filename
        module = sys.modules.get(name)
        if (
            module
            and not name.startswith("rooftune.")
            and not is_installed(module)
            and (line := linecache.getline(file, number))
        ):
            return f" (at {Path(file).name}:{number}, `{line.strip()}`)"
    return ""


def describe_error(error: BaseException) -> str:
    """One line for an exception. Triton wraps the cause in the source of each caller."""
    place = _place(error)
    while error.__cause__ is not None:
        error = error.__cause__
        place = _place(error) or place
    lines = str(getattr(error, "error_message", None) or error).strip().splitlines()
    return ": ".join([type(error).__name__, *lines[:1]]) + place


def gpu_is_lost() -> bool:
    """After an illegal access, every call of this process to the GPU fails."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def _drawn(size: int, most: int) -> list[int]:
    generator = random.Random(0)
    if size > sys.maxsize:  # too long for a range
        return [generator.randrange(size) for _ in range(most)]
    return generator.sample(range(size), min(size, most))


def some_configs(op: Op, call: Call, count: int) -> list[Config]:
    """The config in use, then other valid ones drawn at random, the same each time. A count of 0 means all."""
    described, configs = op.describe(call), [op.choose(call).config]
    for number in _drawn(op.space.size, 20_000 if count else 1_000_000):
        if len(configs) == count:
            break
        config = op.space[number]
        if config != configs[0] and op.refusal(config, described) is None:
            configs.append(config)
    return configs


def run_checks(op: Op, cases: Cases, count: int, how: str = "ran") -> Iterator[Checked]:
    for name, case in cases.items():
        call = build(case)
        judge = Judge(op, call)
        for config in some_configs(op, call, count):
            checked = Checked(op.name, name, op.space.plain(config), how)
            try:
                verdict = judge(Contender.of_op(op, call, config))
                checked.error, checked.fault = verdict.error, verdict.fault
            except Exception as error:
                checked.fault = describe_error(error)
            if checked.fault and gpu_is_lost():
                checked.note = "after this fault the GPU cannot be used again, so nothing more was checked"
                yield checked
                return
            yield checked


def _lacks_gpu(error: BaseException) -> bool:
    """Whether an exception says that there is no GPU. A mistyped name or path may mention one too."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = describe_error(error) if isinstance(error, AssertionError) else str(error)
    mentioned = re.search("cuda|cupy|nvidia|gpu", text, re.IGNORECASE)
    return bool(mentioned) and not isinstance(error, NameError | LookupError | FileNotFoundError)


def _compile(op: Op, name: str, case: Callable[[], Any], count: int) -> tuple[list[Checked], toolchain.Launches]:
    """The checks, of which there is one that says "skipped" if the case or the op asks for a GPU."""
    checks = []
    with toolchain.record_launches(compile_for=H100) as launches:
        try:
            call = build(case)
            for config in some_configs(op, call, count):
                checks.append(Checked(op.name, name, op.space.plain(config), "compiled"))
                try:
                    Contender.of_op(op, call, config).once(private_copy(call))
                except Exception as error:
                    if len(checks) == 1 and not launches.attempted and _lacks_gpu(error):
                        raise
                    checks[-1].fault = describe_error(error)
                    if launches and not (op.folder or type(error).__module__.startswith("triton")):
                        checks[-1].note = _NOT_RUN
        except Exception as error:
            if not _lacks_gpu(error):
                raise
            checks = [Checked(op.name, name, {}, "skipped", note=f"{describe_error(error)}. {_LEAVE_DEVICE_OUT}")]
    return checks, launches


def runs_on_cpu(op: Op, case: Callable[[], Any]) -> bool:
    """Whether this is a user's CPU code, which a machine without a GPU can run and time."""
    if op.folder:
        return False
    checks, launches = _compile(op, "", case, 1)
    return not launches.attempted and checks[0].how != "skipped"


def check_without_gpu(target: str, op: Op, cases: Cases, count: int) -> list[Checked]:
    """Compile each config for sm_90, and run the plain Triton ones in the interpreter, in a subprocess."""
    done: list[Checked] = []
    lacking: dict[str, str] = {}
    """The cases to interpret, each with what its kernels use that the interpreter may get wrong."""
    for name, case in cases.items():
        checks, launches = _compile(op, name, case, count)
        if not (launches.attempted or op.folder or checks[0].how == "skipped"):
            checks = list(run_checks(op, {name: case}, count))
        elif max((launch.programs for launch in launches), default=0) > MOST_INTERPRETED_PROGRAMS:
            checks[-1].note += ". " * bool(checks[-1].note) + _TOO_LARGE
        elif op.folder or (launches and not any(launch.gluon for launch in launches)):
            lacking[name] = "" if op.folder else toolchain.beyond_the_interpreter(launches)
        done += checks
    interpreted = list(_interpret(target, op, list(lacking), count)) if lacking else []
    right = [(checked.case, checked.config) for checked in interpreted if not checked.fault]
    for checked in done:
        if checked.note == _NOT_RUN and (checked.case, checked.config) in right:
            checked.fault, checked.note = None, ""
    for checked in interpreted:
        if checked.fault and lacking.get(checked.case):
            checked.note = f"Triton's interpreter lacks {lacking[checked.case]}, so only a GPU can check this"
            checked.how, checked.error, checked.fault = "skipped", None, None
    return done + interpreted


def _interpret(target: str, op: Op, names: list[str], count: int) -> Iterator[Checked]:
    with tempfile.TemporaryDirectory() as folder:
        answers = Path(folder, "checked.json")
        done = subprocess.run(
            [sys.executable, "-m", __name__, json.dumps([target, op.name, names, count, str(answers)])],
            env={**os.environ, "TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            cause = (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]
            yield Checked(op.name, ", ".join(names), {}, "interpreted", fault=f"the interpreter stopped: {cause}")
        else:
            yield from (Checked(**checked) for checked in json.loads(answers.read_text()))


def _serve_interpreter(target: str, op_name: str, names: list[str], count: int, answers: str) -> None:
    toolchain.mend_interpreter()
    (op,) = (op for op in load(target) if op.name == op_name)
    declared = op.cases | op.checks
    cases = {name: declared[name] if name in declared else op.sized(name) for name in names}  # type: ignore[misc]
    with pretend(INTERPRETER), toolchain.without_autotuning(), torch.no_grad():
        Path(answers).write_text(json.dumps([vars(x) for x in run_checks(op, cases, count, "interpreted")]))


if __name__ == "__main__":
    _serve_interpreter(*json.loads(sys.argv[1]))
