import subprocess

import pytest

OPS = """
import numpy as np, rooftune
from virtual_clock import spend
{prelude}

def peer(x):
    spend(2e-3)
    return x + 1

@rooftune.op(space={{"n": [1, 2]}}, default={{"n": {n}}}, reference=lambda x: x + 1, peers={{"peer": peer}},
             cost=lambda x: (np.prod(x.shape), 0),
             cases={{name: lambda size=size: np.ones(size) for name, size in {cases}.items()}})
def increment(x, *, config):
    spend({seconds})
    return {result}
"""


class Repository:
    def __init__(self, root):
        self.root = root
        root.mkdir()
        self.git("init", "--quiet")

    def git(self, *arguments):
        identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
        command = ["git", *identity, *arguments]
        return subprocess.run(command, cwd=self.root, check=True, capture_output=True, text=True).stdout.strip()

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def ops(self, seconds="1e-3", result="x + 1", cases=None, n=1, prelude="", file="ops.py"):
        self.write(file, OPS.format(seconds=seconds, result=result, cases=cases or {"a": 3}, n=n, prelude=prelude))

    def commit(self, subject="A commit"):
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "-m", subject)
        return self.git("rev-parse", "HEAD")

    def state(self):
        return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in self.root.rglob("*")}


@pytest.fixture
def repository(tmp_path, monkeypatch):
    made = Repository(tmp_path / "my project")
    monkeypatch.chdir(made.root)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    return made
