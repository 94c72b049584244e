"""Starts a worker on a revision's copy of a repository. It runs as a script, before anything else is imported.

Whatever would be imported from the user's own tree, through an editable install say, comes from the copy instead.
If the repository is rooftune's, the ops come from the copy too, and the checker and the timer stay those of the
rooftune that the user ran: all revisions are measured alike.
"""

import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

_HARNESS = ("rooftune.measure", "rooftune.track")


class Redirect:
    def __init__(self, tree: Path, copy: Path) -> None:
        self.tree, self.copy = tree, copy
        prefixes = (Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix))
        self.installed = [prefix for prefix in prefixes if not tree.is_relative_to(prefix)]

    def is_in_tree(self, file: str) -> bool:
        """A Python environment may lie inside the tree, and is no part of it."""
        path = Path(file).resolve()
        outside = any(map(path.is_relative_to, (self.copy, *self.installed)))
        return (
            path.is_relative_to(self.tree) and not outside and "site-packages" not in path.relative_to(self.tree).parts
        )

    def moved(self, file: str) -> str:
        return str(self.copy / Path(file).resolve().relative_to(self.tree)) if self.is_in_tree(file) else file

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if name in _HARNESS:
            return PathFinder.find_spec(name, [str(Path(__file__).parent.parent)])
        if path is not None:  # a submodule lies where its package does
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, None, target) for finder in others)), None)
        if spec is None or not (spec.has_location and spec.origin and self.is_in_tree(spec.origin)):
            return spec
        folder = Path(self.moved(spec.origin)).parents[spec.submodule_search_locations is not None]
        if found := PathFinder.find_spec(name, [str(folder)]):
            return found
        raise ModuleNotFoundError(f"No module named {name!r} in this revision, only in the working tree", name=name)


if __name__ == "__main__":
    redirect = Redirect(Path(sys.argv[1]), Path(sys.argv[2]))
    sys.path[:] = [*map(redirect.moved, sys.path)]
    # The copy's packages go before an installed version of them.
    for folder in (redirect.copy, redirect.copy / "src"):
        sys.path.insert(0, str(folder))
    sys.meta_path.insert(0, redirect)
    runpy.run_module("rooftune.track.worker", {"redirect": redirect}, "__main__")
