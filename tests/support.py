"""Helpers that several test files use."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

ROOT = Path(__file__).parent.parent


def relative_error(result, expected):
    wide = torch.complex128 if expected.is_complex() else torch.float64
    assert result.shape == expected.shape
    gap = torch.linalg.vector_norm(result.to(wide) - expected.to(wide).to(result.device))
    return float(gap) / max(float(torch.linalg.vector_norm(expected.to(wide))), 1e-300)


def python(*arguments, cwd=None, timeout=900, **variables):
    """Run Python as a user would: in a process of its own, without the interpreter's switch."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    paths = [str(Path(path).resolve()) for path in environment.get("PYTHONPATH", "").split(os.pathsep) if path]
    environment |= {"PYTHONPATH": os.pathsep.join(paths), **variables}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=timeout)


def run_script(folder, source, **options):
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source))
    done = python(script, cwd=folder, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def delay(milliseconds=30):
    """Keep the current stream busy, so that work on any other stream would run first."""
    torch.cuda._sleep(int(milliseconds * 2e6))
