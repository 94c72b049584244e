import re

import pytest
import torch
from matplotlib.image import imread
from support import ROOT, python


@pytest.fixture
def figures_of(tmp_path):
    """Run an example, see that it saves a picture, and return the numbers that it prints."""
    if not torch.cuda.is_available():
        pytest.importorskip("finufft")

    def run(name):
        done = python(ROOT / "examples" / f"{name}.py", cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        assert imread(tmp_path / f"{name}.png").std() > 0.05
        return [float(number) for number in re.findall(r"\d+\.\d+(?:e[-+]\d+)?", done.stdout)]

    return run


def test_conjugate_gradients_beat_gridding(figures_of):
    gridding, solved = figures_of("radial_mri")
    assert solved < 5 < gridding


def test_the_damping_rate_is_theorys(figures_of):
    assert figures_of("landau_damping")[0] == pytest.approx(0.1533, rel=0.02)


def test_the_periodogram_finds_the_period_and_agrees_with_scipys(figures_of):
    found, planted, difference = figures_of("periodogram")
    assert found == pytest.approx(planted, abs=2e-3)
    assert difference < 1e-8
