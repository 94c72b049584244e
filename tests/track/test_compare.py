"""`rooftune compare` on revisions. The ops state their cost on a virtual clock."""

import json
import shutil
import subprocess

import psutil
import pytest
import torch
from support import ROOT


def changes(path):
    return {change["case"]: change for change in json.loads(path.read_text())["results"]["changes"]}


def test_each_verdict_and_the_repository_is_left_alone(command, repository, tmp_path):
    names = ["same", "slower", "faster", "wrong", "fixed", "crashes", "raises", "hangs", "noisy", "resized", "removed"]
    cases = {name: size for size, name in enumerate(names, 1)}
    repository.ops(cases=cases, result="x + 1 + (len(x) == 5)")
    first = repository.commit()
    del cases["removed"]
    repository.ops(
        cases=cases | {"resized": 20, "added": 21},
        n=2,
        prelude="import itertools, os, time\nswing = itertools.cycle([0.5] * 6 + [2] * 6).__next__",
        seconds="1e-3 * swing() if len(x) == 9 else 1e-3 * {2: 1.02, 3: 0.5, 4: 0.1}.get(len(x), 1)",
        result="{4: lambda: x, 6: os.abort, 7: lambda: 1 / 0, 8: lambda: time.sleep(999)}.get(len(x), lambda: x + 1)()",
    )
    state = repository.state()
    status, out, _ = command(
        "compare", "HEAD", ".", "ops.py", "--timeout", 30, "--seconds", 0, "--json", tmp_path / "c.json"
    )
    assert repository.state() == state
    assert not psutil.Process().children()
    found = changes(tmp_path / "c.json")
    assert {name: change["verdict"] for name, change in found.items()} == {
        **{name: name for name in ("same", "slower", "faster", "wrong", "fixed", "removed", "added")},
        **dict.fromkeys(("crashes", "raises", "hangs"), "wrong"),
        "noisy": "too noisy",
        "resized": "case changed",
    }
    assert status == 1
    assert found["slower"]["time"] == pytest.approx({"value": 1.02, "low": 1.02, "high": 1.02})
    assert found["wrong"]["time"] is None
    for text in ("+2.0%", "SIGABRT", "ZeroDivisionError", "did not finish", "config: n 1 → 2", "changed in ops.py"):
        assert text in out
    before = json.loads((tmp_path / "c.json").read_text())["results"]["before"]["code"]
    assert (before["commit"], before["loaded"]) == (first, {"ops.py": repository.git("rev-parse", "HEAD:ops.py")})


def test_a_difference_between_two_processes_is_no_alarm(command, repository, tmp_path):
    """The first process to load is slow for good, as one with unlucky memory would be."""
    lock = tmp_path / "taken"
    prelude = f"import os\ntry:\n    os.mkdir({str(lock)!r}); luck = 1.1\nexcept OSError:\n    luck = 1"
    repository.ops(prelude=prelude, seconds="1e-3 * luck")
    repository.commit()
    status, out, _ = command("compare", "HEAD", "HEAD", "ops.py")
    assert (status, "too noisy" in out, "the same in all 1 imported files" in out) == (0, True, True)


HOOK = """
import importlib.util, sys
class Finder:
    def find_spec(self, name, path=None, target=None):
        return importlib.util.spec_from_file_location(name, {file!r}) if name == "kernels" else None
sys.meta_path.append(Finder())
"""


@pytest.mark.parametrize("installed_by", ["path", "import hook", "pip"])
def test_an_installed_package_gives_each_revision_its_own_code(
    command, repository, tmp_path, monkeypatch, installed_by
):
    """The file of ops is new, and the command runs from a subfolder."""
    for seconds in (1e-3, 2e-3):
        repository.write("python/kernels/__init__.py", "from .speed import SECONDS")
        repository.write("python/kernels/speed.py", f"SECONDS = {seconds}")
        repository.write("ports/numpy/__init__.py", "raise ImportError('not the real one')")
        repository.write(".gitattributes", "python export-ignore")
        repository.commit()
    repository.ops(prelude="import kernels", seconds="kernels.SECONDS", file="bench/ops.py")
    (tmp_path / "sitecustomize.py").write_text(HOOK.format(file=str(repository.root / "python/kernels/__init__.py")))
    shutil.copytree(repository.root / "python", tmp_path / "site-packages")
    folders = {"path": repository.root / "python", "import hook": tmp_path, "pip": tmp_path / "site-packages"}
    monkeypatch.syspath_prepend(folders[installed_by])
    monkeypatch.chdir("bench")
    status, out, _ = command("compare", "HEAD", "HEAD~1", "ops.py:increment")
    assert (status, "-50.0%" in out, "changed in python/kernels/speed.py" in out) == (0, True, True), out


def test_an_edit_that_voids_a_tuned_config_is_no_slowdown(command, repository):
    repository.ops(n=2, seconds='1e-3 * config["n"]')
    repository.commit()
    assert "config={'n': 1}" in command("tune", "ops.py", "--budget", 600)[1]
    repository.ops(n=2, seconds='1e-3 * config["n"]', result="1 + x")
    status, out, _ = command("compare", "HEAD", ".", "ops.py")
    assert (status, "1 same" in out, "1.000 ms" in out) == (0, True, True), out


def test_frozen_configs_that_are_not_committed_and_links_into_the_tree(command, repository, monkeypatch):
    repository.write(".gitignore", "frozen.json")
    repository.write("frozen.json", '{"format": "rooftune-configs", "version": 1, "entries": []}')
    monkeypatch.setenv("ROOFTUNE_CONFIGS", "frozen.json")
    repository.ops(prelude="SECONDS = float(open('link').read())", seconds="SECONDS")
    (repository.root / "link").symlink_to(repository.root / "seconds")
    for seconds in ("1e-3", "3e-3"):
        repository.write("seconds", seconds)
        repository.commit()
    assert "+200.0%" in command("compare", "HEAD~1", "HEAD", repository.root / "ops.py")[1]


def test_revisions_with_no_case_in_common_are_refused(command, repository):
    repository.ops()
    repository.commit()
    repository.ops(cases={"renamed": 3}, seconds=1)
    status, _, err = command("compare", "HEAD", ".", "ops.py")
    assert (status, "no case in common" in err) == (2, True)


def test_code_from_the_working_tree_is_refused(command, repository):
    repository.write("helper.py", "")
    load = f"spec = util.spec_from_file_location('h', {str(repository.root / 'helper.py')!r})"
    repository.ops(
        prelude=f"import sys\nfrom importlib import util\n{load}\nsys.modules['h'] = util.module_from_spec(spec)"
    )
    repository.commit()
    status, _, err = command("compare", "HEAD", "HEAD", "ops.py")
    assert (status, "helper.py from the working tree" in err) == (2, True)


def test_submodules_and_a_build_step(command, repository, tmp_path):
    inner = type(repository)(tmp_path / "inner")
    inner.write("speed.py", "SECONDS = 1e-3")
    inner.commit()
    repository.git("-c", "protocol.file.allow=always", "submodule", "add", str(inner.root), "inner")
    repository.ops(prelude="from built import SECONDS", seconds="SECONDS")
    repository.commit()
    repository.write("inner/speed.py", "SECONDS = 3e-3")
    status, _, err = command("compare", "HEAD", ".", "ops.py")
    assert (status, "does not build" in err, "'built'" in err) == (2, True, True)
    status, out, _ = command("compare", "HEAD", ".", "ops.py", "--setup", "cp inner/speed.py built.py")
    assert (status, "+200.0%" in out, (repository.root / "built.py").exists()) == (1, True, False)


def test_what_changed_in_a_kernels_machine_code(command, repository):
    pytest.importorskip("triton")
    source = (ROOT / "examples" / "vector_add.py").read_text()
    source = source.replace("BLOCK: tl.constexpr", "BLOCK: tl.constexpr, ONE: tl.constexpr = 1")
    source = source.replace(
        '(triton.cdiv(x.numel(), config["BLOCK"]),)', 'lambda m: (x.numel() // m["BLOCK"] + m["ONE"],)'
    )
    repository.write("ops.py", source)
    repository.commit()
    repository.write("ops.py", source.replace("[128, 256, 1024, 4096]", "[4096, 1024]"))
    status, out, err = command("compare", "HEAD", ".", "ops.py")
    assert status == 0 or torch.cuda.is_available(), err
    assert all(text in out for text in ("BLOCK 128 → 4096", "kernel add_kernel: registers", "instructions", "FADD +"))
    assert ("not timed" in out) != torch.cuda.is_available()


def test_the_built_in_ops_come_from_the_revision(command, repository):
    pytest.importorskip("triton")
    subprocess.run(["cp", "-r", ROOT / "src", ROOT / ".gitignore", repository.root], check=True)
    repository.commit()
    kernels = repository.root / "src/rooftune/stream/kernels.py"
    kernels.write_text(kernels.read_text() + "# a change\n")
    (repository.root / "src/rooftune/measure/timer.py").write_text("raise SystemExit('the timer is the callers')")
    _, out, err = command("compare", "HEAD", ".", "stream.add", "--size", "5000")
    assert "Code: changed in src/rooftune/stream/kernels.py\n" in "\n".join(map(str.rstrip, out.splitlines())), err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compare HEAD nothing ops.py", "'nothing' names no commit"),
        ("compare HEAD run.json", "two revisions or two records"),
        ("compare HEAD HEAD gemm", "this is another repository"),
        ("history HEAD ops.py", "as A..B"),
        ("history HEAD...HEAD~1 ops.py", "as A..B"),
        ("bisect HEAD..HEAD~1 ops.py", "not an ancestor"),
    ],
)
def test_bad_usage_exits_with_2(command, repository, arguments, message):
    repository.ops()
    repository.commit()
    repository.commit()
    status, _, err = command(*arguments.split())
    assert (status, message in err) == (2, True), err


def test_outside_a_repository(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    status, _, err = command("compare", "HEAD", ".", "ops.py")
    assert (status, "not a git repository" in err) == (2, True)
