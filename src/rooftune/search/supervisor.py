"""Starting, watching and replacing the worker process."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any


class Worker:
    """A spawned process, in a session of its own so that it can be ended together with its compilers."""

    def __init__(self) -> None:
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
                [sys.executable, "-P", "-m", "rooftune.search.worker", str(theirs.fileno())],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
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
