"""Where figures come from: the machine, the toolchain and the commit."""

import hashlib
import importlib.metadata
import platform
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

import rooftune
from rooftune.core import toolchain
from rooftune.core.gpu import Gpu, default_device, gpu_of

Facts = dict[str, str | None]

HARDWARE = ("gpu", "card", "cpu", "power limit", "top SM clock", "top memory clock")
TOOLCHAIN = ("driver", "cuda", "python", "torch", "triton", "numpy", "cufinufft")

_QUERIES = {
    "driver": "driver_version",
    "power limit": "power.limit",
    "top SM clock": "clocks.max.sm",
    "top memory clock": "clocks.max.memory",
    "SM clock": "clocks.sm",
    "memory clock": "clocks.mem",
}


@dataclass(frozen=True)
class Code:
    """A commit, with or without changes on top."""

    commit: str
    subject: str = ""
    modified: bool = False
    loaded: dict[str, str] | None = None
    """Each file of the repository that the measuring process imported, with git's hash of its content."""

    def __str__(self) -> str:
        return self.commit[:8] + " with changes" * self.modified


def git(folder: Path, *arguments: str, environment: dict[str, str] | None = None) -> str:
    """Git's output. It takes no lock, and so leaves the repository as it was."""
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, check=True, errors="surrogateescape")
    return done.stdout.removesuffix("\n")


def describe_commit(folder: Path, revision: str, modified: bool = False) -> Code:
    commit, _, subject = git(folder, "log", "-1", "--no-show-signature", "--format=%H %s", revision, "--").partition(
        " "
    )
    return Code(commit, "".join(letter if letter.isprintable() else " " for letter in subject), modified)


def working_tree(folder: Path, *watched: str) -> Code:
    """Untracked files, such as earlier records, count as changes only where they are watched."""
    changes = git(folder, "status", "--porcelain", "--untracked-files=no")
    return describe_commit(folder, "HEAD", bool(changes or git(folder, "status", "--porcelain", "--", *watched)))


def code_of(file: Path) -> Code | None:
    """The state of the repository that this file is part of, if it is part of one."""
    with suppress(OSError, subprocess.CalledProcessError):
        if git(file.parent, "ls-files", "--cached", "--others", "--exclude-standard", "--", file.name):
            return working_tree(file.parent, file.name)
    return None


def _card(gpu: Gpu) -> Facts:
    """A digest tells one card from another of its model, and does not give its identity away."""
    uuid = str(torch.cuda.get_device_properties(gpu.index).uuid)
    facts: Facts = {"card": hashlib.sha256(uuid.encode()).hexdigest()[:8]}
    command = ["nvidia-smi", f"--id=GPU-{uuid}", f"--query-gpu={','.join(_QUERIES.values())}", "--format=csv,noheader"]
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        answer = subprocess.run(command, capture_output=True, check=True, text=True, timeout=20).stdout
        facts |= dict(zip(_QUERIES, answer.strip().split(", "), strict=True))
    return facts


def _cpu() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.machine()


def machine() -> Facts:
    gpu = gpu_of(default_device())
    facts: Facts = {
        "gpu": gpu.name if gpu else None,
        **(_card(gpu) if gpu and gpu.index >= 0 else {}),
        "cpu": _cpu(),
        "rooftune": rooftune.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "triton": toolchain.VERSION,
    }
    for library in ("numpy", "cufinufft"):
        with suppress(importlib.metadata.PackageNotFoundError):
            facts[library] = importlib.metadata.version(library)
    return facts


def device_name(facts: Facts) -> str:
    return facts.get("gpu") or facts.get("cpu") or "CPU"


def headline(facts: Facts) -> str:
    return f"{device_name(facts)}, PyTorch {facts.get('torch')}, Triton {facts.get('triton')}"
