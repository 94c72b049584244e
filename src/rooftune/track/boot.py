"""Starts a worker on a revision's copy of a repository. It runs as a script, before anything else is imported.

What would be imported from the user's own tree, or from an installed version of one of the repository's packages,
comes from the copy instead. If the repository is rooftune's, the ops come from the copy too, and the checker and the
timer stay those of the rooftune that the user ran: all revisions are measured alike.
"""

import os
import re
import runpy
import sys
import sysconfig
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import spec_from_file_location
from pathlib import Path
from typing import Any

_HARNESS = ("rooftune.measure", "rooftune.track")
_SOURCES, _PROJECT_FILES = ("src", "python", "lib"), ("pyproject.toml", "setup.py", "setup.cfg")
_NOT_OURS = re.compile(
    r"\..*|_?(third|3rd).?party|_?vendor\w*|extern\w*|deps|tests?|build|docs?|examples?|node_modules"
)
"""Folders whose packages are other people's, or are never installed."""


def _packages(root: Path) -> dict[str, str]:
    """The folder that holds each top-level package. Of two with one name, the nearer to the root."""
    found: list[tuple[int, str, str]] = []
    for folder, inner, files in os.walk(root):
        path = Path(folder)
        is_package = "__init__.py" in files and path != root
        inner[:] = [] if is_package else [name for name in inner if not _NOT_OURS.fullmatch(name)]
        # Elsewhere, a folder such as kernels/triton is part of a namespace, and no version of Triton.
        is_source = path.parent.name in _SOURCES or any((path.parent / name).exists() for name in _PROJECT_FILES)
        if is_package and is_source and path.name not in sys.stdlib_module_names:
            found.append((len(path.parts), path.name, str(path.parent)))
    return {name: parent for _, name, parent in sorted(found, reverse=True)}


class Redirect:
    def __init__(self, copy: Path, trees: Sequence[Path]) -> None:
        """`trees` are the repository's working trees."""
        self.copy, self.trees = copy, sorted(trees, key=lambda tree: -len(tree.parts))
        self.packages = _packages(copy)
        prefixes = (Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix))
        self.environments = [x for x in prefixes if not any(tree.is_relative_to(x) for tree in trees)]

    def moved(self, file: str) -> str:
        """The copy's counterpart of a path in a working tree. A Python environment there is no part of the tree."""
        path = Path(file).resolve()
        tree = next(filter(path.is_relative_to, self.trees), None)
        if tree is None or any(map(path.is_relative_to, (self.copy, *self.environments))):
            return file
        return file if "site-packages" in path.relative_to(tree).parts else str(self.copy / path.relative_to(tree))

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if name.startswith(_HARNESS):
            return PathFinder.find_spec(name, [str(Path(__file__).parent.parent)] if name in _HARNESS else path)
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        origin = spec.origin if spec and spec.has_location else None
        if origin and (moved := self.moved(origin)) != origin and Path(moved).is_file():
            return spec_from_file_location(name, moved)
        if name in self.packages and not (origin and Path(origin).is_relative_to(self.copy)):
            return PathFinder.find_spec(name, [self.packages[name]])
        if origin and moved != origin:
            raise ModuleNotFoundError(f"No module named {name!r} in this revision, only in the working tree", name=name)
        return spec


if __name__ == "__main__":
    redirect = Redirect(Path(sys.argv[1]), [*map(Path, sys.argv[2:-1])])
    standard = [entry for entry in sys.path if entry == sysconfig.get_path("stdlib") or entry.endswith("lib-dynload")]
    sys.path[:] = [*standard, str(redirect.copy / "src"), str(redirect.copy), *map(redirect.moved, sys.path)]
    sys.meta_path.insert(0, redirect)
    runpy.run_module("rooftune.track.worker", {"redirect": redirect}, "__main__")
