"""Put `rooftune compare`, `history` and `bisect` to the test, in scratch repositories with planted slowdowns.

python examples/planted_slowdowns.py alarms [CASES]   # false alarms, and how often a slowdown of 2% is caught
python examples/planted_slowdowns.py commits [bisect] # one of 12 commits is slower: is it marked, and named?

The op is a chain of multiply-adds, which takes about 10 µs in half the cases and 1 ms in the others. It is a Triton
kernel on a GPU and a Python loop without one, where the slowdown among the commits is 50% and not 2%.
The records are left in the current folder, for `rooftune report`.
"""

import collections
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

ON_GPU = torch.cuda.is_available()
ON_THE_GPU = """
import triton, triton.language as tl

@triton.jit(do_not_specialize=["steps"])
def kernel(x, out, one, zero, steps):
    place = tl.program_id(0) * 128 + tl.arange(0, 128)
    value = tl.load(x + place)
    for _ in range(steps):
        value = value * one + zero
    tl.store(out + place, value)

def chain(x, steps):
    out = torch.empty_like(x)
    kernel[(len(x) // 128,)](x, out, 1.0, 0.0, steps)
    return out
"""
ON_THE_CPU = """
def chain(x, steps):
    value = 1.0
    for _ in range(steps):
        value = value * 1.0 + 0.0
    return x.clone()
"""
OPS = """import torch, rooftune
{chain}
STEPS, PEERS = {steps}, {peers}

@rooftune.op(
    space={{}},
    reference=lambda x, length: x,
    peers={{"first version": lambda x, length: chain(x, PEERS[length])}},
    cases={{
        f"{{length}}/{{number}}": lambda length=length: (torch.randn(8192), length)
        for length in STEPS
        for number in range({copies})
    }},
)
def repeat(x, length, *, config):
    return chain(x, STEPS[length])
"""


class Scratch:
    """A repository whose commits differ in the steps of the chain."""

    def __init__(self, folder, copies):
        self.folder, self.copies = Path(folder), copies
        self.git("init", "--quiet")
        # A call's time is a fixed part and a part for each step. Both are measured, so that 2% is 2% of the whole.
        self.write({"few": 200, "many": 20_000})
        few, many = (x["seconds"] for x in self.rooftune("calibration", "bench", "-k", "/0", quiet=True))
        self.per_step = (many - few) / 19_800
        self.fixed = few - 200 * self.per_step

    def git(self, *arguments):
        identity = "-c", "user.name=scratch", "-c", "user.email=scratch@example.invalid", "-c", "commit.gpgsign=false"
        subprocess.run(["git", *identity, *arguments], cwd=self.folder, check=True)

    def steps(self, factor):
        lengths = {"10us": 1e-5, "1ms": 1e-3}
        return {name: round((factor * seconds - self.fixed) / self.per_step) for name, seconds in lengths.items()}

    def write(self, steps, peers=None, ending=""):
        text = OPS.format(
            chain=ON_THE_GPU if ON_GPU else ON_THE_CPU, steps=steps, peers=peers or steps, copies=self.copies
        )
        (self.folder / "ops.py").write_text(text + ending)

    def commit(self, subject, factor=1.0, ending=""):
        self.write(self.steps(factor), self.steps(1), ending)
        self.git("add", "ops.py")
        self.git("commit", "--quiet", "--allow-empty", "-m", subject)

    def rooftune(self, name, *arguments, quiet=False):
        record = (self.folder if name == "calibration" else Path.cwd()) / f"{name}.json"
        record.unlink(missing_ok=True)
        command = [sys.executable, "-B", "-m", "rooftune", *arguments, "ops.py", "--json", record]
        done = subprocess.run(command, cwd=self.folder, capture_output=quiet, text=True)
        if not record.exists():
            sys.exit(done.stderr)
        return json.loads(record.read_text())["results"]


def alarms(folder, cases="100"):
    scratch = Scratch(folder, int(cases) // 2)
    scratch.commit("As it was")
    scratch.commit("Two percent slower", 1.02)
    for name, after in (("itself", "HEAD~1"), ("planted", "HEAD")):
        began = time.monotonic()
        changes = scratch.rooftune(name, "compare", "HEAD~1", after, quiet=True)["changes"]
        print(f"{name}: {(time.monotonic() - began) / len(changes):.1f} s a case, start-up included")
        for length in ("10us", "1ms"):
            own = [x for x in changes if x["case"].startswith(length)]
            median = sorted(x["time"]["value"] for x in own)[len(own) // 2]
            print(
                f"  {length}: {dict(collections.Counter(x['verdict'] for x in own))}, median change {median - 1:+.1%}"
            )


def commits(folder, *commands):
    scratch = Scratch(folder, 1)
    for number in range(1, 13):
        subject = {4: "Leave a bracket open", 8: "Make it slower"}.get(number, f"Change nothing, number {number}")
        scratch.commit(subject, 1 if number < 8 else 1.02 if ON_GPU else 1.5, f"# {number}\n" + "(" * (number == 4))
    for command in commands or ("history", "bisect"):
        scratch.rooftune(command, command, "HEAD~11..", "--threshold", "2" if ON_GPU else "20")


if __name__ == "__main__":
    scenario = {"alarms": alarms, "commits": commits}.get(sys.argv[1] if sys.argv[1:] else "")
    with tempfile.TemporaryDirectory() as folder:
        scenario(folder, *sys.argv[2:]) if scenario else sys.exit(__doc__)
