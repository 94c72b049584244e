import ast

import pytest
from support import ROOT

MAY_IMPORT = {
    "core": [],
    **dict.fromkeys(("gemm", "nufft", "stream", "measure"), ("core",)),
    **dict.fromkeys(("search", "track"), ("core", "measure")),
}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_point_one_way(folder):
    for file in (ROOT / "src" / "rooftune" / folder).glob("*.py"):
        names = [node.module for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.ImportFrom)]
        folders = {name.split(".")[1] for name in names if name.startswith("rooftune.")}
        assert folders <= {folder, *MAY_IMPORT[folder]}, file
