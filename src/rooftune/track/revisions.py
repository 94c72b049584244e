"""Revisions of the user's repository, copied out of it. Its files, index and refs are only ever read."""

import functools
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from rooftune.core.loading import UsageError
from rooftune.measure.provenance import Code, describe_commit, git, working_tree

WORKING_TREE = "."


@dataclass(frozen=True)
class Revision:
    code: Code
    live: bool = False
    """Whether it is the working tree."""

    def __str__(self) -> str:
        return "the working tree" if self.live else str(self.code)


def _cause(error: subprocess.CalledProcessError) -> str:
    return (error.stderr.strip().splitlines() or [f"exit status {error.returncode}"])[0].removeprefix("fatal: ")


class Repository:
    """The one around the current folder."""

    def __init__(self) -> None:
        try:
            self.root = Path(git(Path.cwd(), "rev-parse", "--show-toplevel")).resolve()
        except FileNotFoundError:
            raise UsageError("comparing revisions needs git, which is not installed") from None
        except subprocess.CalledProcessError as error:
            raise UsageError(f"{Path.cwd()}: {_cause(error)}") from None

    def revision(self, name: str) -> Revision:
        try:
            if name == WORKING_TREE:
                return Revision(working_tree(self.root, "*.py"), live=True)
            commit = git(self.root, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
            return Revision(describe_commit(self.root, commit))
        except subprocess.CalledProcessError:
            shallow = git(self.root, "rev-parse", "--is-shallow-repository") == "true"
            hint = ". This clone is shallow: fetch more of its history" * shallow
            raise UsageError(f"{name!r} names no commit in {self.root}; the working tree is '.'{hint}") from None

    def between(self, first: Revision, last: Revision) -> list[Revision]:
        """From `first` to `last` by first parents, so that a merged branch is one step."""
        if first.live or git(self.root, "rev-list", "-1", first.code.commit, f"^{last.code.commit}", "--"):
            raise UsageError(f"{first} is not an ancestor of {last}; name the older revision first")
        ends = f"{first.code.commit}..{last.code.commit}"
        descendants = set(git(self.root, "rev-list", "--ancestry-path", ends, "--").split())
        line = git(self.root, "rev-list", "--first-parent", "--reverse", ends, "--").split()
        commits = [commit for commit in line if commit in descendants]  # `first` may lie on a merged branch
        return [first, *map(self.revision, commits), *[last] * last.live]

    def is_committed(self, file: Path) -> bool:
        return bool(git(self.root, "--literal-pathspecs", "ls-tree", "HEAD", "--", str(file)))

    @functools.cached_property
    def trees(self) -> list[Path]:
        """This working tree and any others."""
        lines = git(self.root, "worktree", "list", "--porcelain").splitlines()
        return [
            self.root,
            *(Path(line.removeprefix("worktree ")).resolve() for line in lines if line.startswith("worktree ")),
        ]

    def export(self, revision: Revision, folder: Path) -> None:
        """Write a revision's files, with its submodules', into a new folder."""
        try:
            _copy_files(self.root, folder) if revision.live else _check_out(self.root, revision.code.commit, folder)
        except subprocess.CalledProcessError as error:
            raise UsageError(f"git could not export {revision}: {_cause(error)}") from None
        for link in filter(Path.is_symlink, folder.rglob("*")):
            target = link.readlink()
            if target.is_relative_to(self.root) and (own := folder / target.relative_to(self.root)).exists():
                link.unlink()
                link.symlink_to(own)


def _is_repository(folder: Path) -> bool:
    return (folder / ".git").exists()


def _check_out(root: Path, commit: str, folder: Path) -> None:
    """Through an index of its own. `git archive` would leave out what is marked export-ignore."""
    folder.mkdir(parents=True, exist_ok=True)
    index = folder / ".rooftune-index"
    environment = {**os.environ, "GIT_INDEX_FILE": str(index)}
    alone = "-c", "core.sparseCheckout=false", "-c", "core.splitIndex=false", "-c", f"core.hooksPath={os.devnull}"
    git(root, *alone, "read-tree", commit, environment=environment)
    git(root, *alone, "checkout-index", "--all", f"--prefix={folder}/", environment=environment)
    index.unlink()
    for entry in filter(None, git(root, "ls-tree", "-r", "-z", commit).split("\0")):
        facts, _, name = entry.partition("\t")
        _, kind, content = facts.split()
        if kind == "commit" and _is_repository(root / name):
            _check_out(root / name, content, folder / name)


def _copy_files(root: Path, folder: Path) -> None:
    """All that git does not ignore, so that edits made during a comparison cannot reach it."""
    folder.mkdir(parents=True, exist_ok=True)
    names = git(root, "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
    environments = tuple(name.removesuffix("pyvenv.cfg") for name in names if name.endswith("/pyvenv.cfg"))
    for name in dict.fromkeys(name for name in names if name and not name.startswith(environments)):
        source, target = root / name, folder / name
        if source.is_file() or source.is_symlink():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, target, follow_symlinks=False)
        elif _is_repository(source):
            _copy_files(source, target)
