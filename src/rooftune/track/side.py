"""One side of a comparison: a revision's copy, and the worker that runs it."""

import math
import shutil
import subprocess
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rooftune.core import lookup
from rooftune.core.loading import UsageError, split_target
from rooftune.measure.jobs import Key
from rooftune.measure.provenance import Code, Facts
from rooftune.measure.result import Result
from rooftune.measure.supervisor import Worker
from rooftune.track.revisions import Repository, Revision


@dataclass(frozen=True)
class Request:
    """What to measure in each revision."""

    targets: list[str]
    patterns: list[str]
    sizes: list[str]
    setup: str | None = None
    """A shell command that builds a copy."""
    timeout: float = 600


class BuildError(UsageError):
    """A revision whose ops cannot be loaded."""

    def __init__(self, revision: Revision, cause: str) -> None:
        super().__init__(f"{revision} does not build: {cause}")
        self.cause = cause


class CaseFailure(RuntimeError):
    """A case that raised, crashed or hung. The worker has been stopped, and starts anew when it is next asked."""

    def __init__(self, side: "Side", cause: str) -> None:
        super().__init__(cause)
        self.side = side


class Side:
    def __init__(self, repository: Repository, revision: Revision, request: Request) -> None:
        self.repository, self.revision, self.request = repository, revision, request
        self._scratch = tempfile.TemporaryDirectory(prefix="rooftune-")
        self.copy = Path(self._scratch.name).resolve() / repository.root.name
        self.worker = Worker(
            ["-B", str(Path(__file__).with_name("boot.py")), *map(str, (self.copy, *repository.trees))]
        )
        self.targets: list[str] = []
        self.keys: list[Key] = []
        self.machine: Facts = {}
        self.loaded: dict[str, str] = {}
        self._ready = False

    def __enter__(self) -> "Side":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.stop()
        self._scratch.cleanup()

    @property
    def code(self) -> Code:
        return replace(self.revision.code, loaded=dict(sorted(self.loaded.items())))

    def _moved(self, path: Path) -> Path:
        path, root = path.resolve(), self.repository.root
        return self.copy / path.relative_to(root) if path.is_relative_to(root) else path

    def _target(self, target: str) -> str:
        """The same op as this side must name it."""
        named, op = split_target(target)
        if not named.endswith(".py"):
            return target
        file = Path(named).resolve()
        own = self._moved(file)
        if file.is_file() and not own.exists() and not self.repository.is_committed(file):
            own.parent.mkdir(parents=True, exist_ok=True)  # written for this comparison, it serves every revision
            shutil.copy(file, own)
        return f"{own}:{op}" if op else str(own)

    def _build(self) -> None:
        self.repository.export(self.revision, self.copy)
        self.targets, self.worker.folder = list(map(self._target, self.request.targets)), self._moved(Path.cwd())
        self.worker.folder.mkdir(parents=True, exist_ok=True)
        # PyTorch caches an extension under its name, so two revisions would load the same one.
        variables = {"TORCH_EXTENSIONS_DIR": str(self.copy.parent / ".extensions")}
        if frozen := lookup.frozen_file():
            variables["ROOFTUNE_CONFIGS"] = str(own if (own := self._moved(frozen)).exists() else frozen.resolve())
        self.worker.variables = variables
        if self.request.setup:
            self._set_up(self.request.setup)

    def _set_up(self, command: str) -> None:
        options: Any = {"stdin": subprocess.DEVNULL, "capture_output": True, "errors": "replace"}
        try:
            done = subprocess.run(command, shell=True, cwd=self.copy, timeout=self.request.timeout, **options)
        except subprocess.TimeoutExpired:
            raise BuildError(self.revision, f"--setup did not finish in {self.request.timeout:g} s") from None
        if done.returncode:
            last = (done.stdout + done.stderr).strip().splitlines()[-1:]
            raise BuildError(self.revision, ": ".join([f"--setup ended with status {done.returncode}", *last]))

    def start(self) -> None:
        """Begin to load, so that two sides can do it at once."""
        if self.worker.process is None:
            if not self.copy.exists():
                self._build()
            self.worker.start()
            self.worker.send("load", self.targets, self.request.patterns, self.request.sizes)

    def load(self) -> "Side":
        if not self._ready:
            self.start()
            try:
                self.keys, self.machine = self._answer()
            except CaseFailure as failure:
                raise BuildError(self.revision, str(failure)) from None
            self._ready = True
            self.prove()
        return self

    def stop(self) -> None:
        self.worker.stop()
        self._ready = False

    def prove(self) -> None:
        """Note which files the worker has imported so far, and refuse if one is not this revision's."""
        if self._ready:
            try:
                self.loaded |= self.ask("loaded")
            except CaseFailure as failure:
                raise UsageError(f"{self.revision} cannot be compared: {failure}") from None

    def _answer(self) -> Any:
        kind, *details = self.worker.receive(self.request.timeout)
        if kind == "done":
            return details[0]
        self.stop()
        cause = details[0] if details else f"it did not finish in {self.request.timeout:g} s"
        cause = f"it ended its process ({cause})" if kind == "died" else cause
        raise CaseFailure(self, cause.replace(f"{self.copy}/", ""))

    def ask(self, *request: Any) -> Any:
        self.load().worker.send(*request)
        return self._answer()


def failed(key: Key, failure: CaseFailure) -> Result:
    return Result(*key, {}, "", "device", math.inf, str(failure))
