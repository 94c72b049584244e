"""Finished trials on disk, one line each, so that a search that was stopped goes on where it was."""

import hashlib
import json
import math
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rooftune.core import store
from rooftune.core.declaration import Call
from rooftune.core.keys import exact_key
from rooftune.core.op import Op
from rooftune.core.space import Config

VERSION = 1


@dataclass(frozen=True)
class Trial:
    config: Config
    seconds: float = math.inf
    fault: str | None = None
    """Why the config was dropped, if it was."""

    @property
    def may_pass_later(self) -> bool:
        """Whether it failed for lack of memory or time, which says little about another run."""
        return any(cause in (self.fault or "") for cause in ("OutOfMemory", "MemoryError", "did not finish"))


def folder(op_name: str = "") -> Path:
    return store.home() / "trials" / (op_name and hashlib.sha256(op_name.encode()).hexdigest()[:8])


class Journal:
    """The trials of one op, problem, card and toolchain. A change to any of them starts another journal."""

    def __init__(self, op: Op, call: Call) -> None:
        self.op, self.entry = op, op.entry(call, {})
        identity = repr((self.entry.key, op.digest, call.to(exact_key), op.cost and op.describe(call).to(op.cost)))
        self.path = folder(op.name) / f"{hashlib.sha256(identity.encode()).hexdigest()[:20]}.v{VERSION}.jsonl"
        self.writable = True

    def read(self) -> list[Trial]:
        trials: dict[Config, Trial] = {}
        with suppress(OSError):
            for line in self.path.read_bytes().splitlines():
                with suppress(ValueError, TypeError, KeyError):  # cut short by a kill, or from a space since changed
                    raw = json.loads(line)
                    config = self.op.space.config(raw["config"])
                    trials[config] = Trial(config, float(raw["seconds"] or math.inf), raw["fault"])
        return list(trials.values())

    def append(self, trial: Trial) -> None:
        config = self.op.space.plain(trial.config)
        line = json.dumps({"config": config, "seconds": None if trial.fault else trial.seconds, "fault": trial.fault})
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a") as file:
                file.write(f"\n{line}")  # the line before may have been cut short
        except OSError as error:
            if self.writable:
                warnings.warn(f"Could not write {self.path} ({error}), so this search cannot resume.", stacklevel=2)
            self.writable = False
