"""Starting, watching and replacing a worker process."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch


class Worker:
    """A spawned process, in a session of its own so that it can be ended together with its compilers."""

    def __init__(
        self,
        arguments: Sequence[str],
    ) -> None:
        """Python gets these arguments, and then the connection's number."""
        self.arguments = arguments
        self.folder: Path | None = None
        self.variables: Mapping[str, str] = {}
        self.process: subprocess.Popen | None = None

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self) -> None:
        if self.process is not None:
            return
        self.connection, theirs = Pipe()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115  (closed by `stop`)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", *self.arguments, str(theirs.fileno())],
                cwd=self.folder,
                env={**os.environ, **self.variables, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.PIPE,
                stdout=self.log,
                stderr=self.log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def stop(self) -> None:
        process, self.process = self.process, None
        if process is not None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()
            self.connection.close()
            self.log.close()

    def send(self, *request: Any) -> None:
        with suppress(OSError):  # `receive` reports the death
            self.connection.send(request)

    def receive(self, timeout: float) -> tuple:
        """The worker's next message, ("silent",) if there is none in time, or ("died", cause)."""
        try:
            return self.connection.recv() if self.connection.poll(max(0, timeout)) else ("silent",)
        except (EOFError, OSError):
            assert self.process is not None
            status = self.process.wait()
            self.log.seek(0)
            last = self.log.read().decode(errors="replace").strip().splitlines()[-1:]
            cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
            return "died", ": ".join([cause, *last])


def _die_with_parent() -> None:
    """Standard input is a pipe that the parent never writes to, and that closes however the parent ends."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def serve_parent(serve: Callable[[Connection], None]) -> None:
    """A worker's main function."""
    threading.Thread(target=_die_with_parent, daemon=True).start()
    with torch.no_grad():
        serve(Connection(int(sys.argv[-1])))
