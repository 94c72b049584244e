import re

import pytest
import torch
from support import ROOT, run_script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", ["README.md", "docs/matmul.md", "docs/nufft.md", "docs/applications.md", "docs/tuning.md"]
)
def test_whole_code_blocks_run(tmp_path, page):
    if not torch.cuda.is_available():
        pytest.importorskip("finufft")
    if "applications" in page:
        pytest.importorskip("mrinufft")
    blocks = re.findall(r"```python\n((?:import|from) .*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    for block in blocks:
        run_script(tmp_path, block)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
