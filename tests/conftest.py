"""Kernel tests run on the GPU if there is one, and in Triton's interpreter if not."""

import os
import time

import hypothesis
import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

import rooftune  # noqa: E402
from rooftune.cli import main  # noqa: E402
from rooftune.core import toolchain  # noqa: E402
from rooftune.core.gpu import INTERPRETER, pretend  # noqa: E402
from rooftune.measure import timer  # noqa: E402

if not HAS_GPU and toolchain.INSTALLED:
    import gluon_emulation

    gluon_emulation.install()

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--every-config", action="store_true", help="run all of matmul's configs instead of a sample")


def pytest_runtest_setup(item):
    marks = {mark.name for mark in item.iter_markers()}
    if marks & {"gpu", "hopper", "huge"} and not HAS_GPU:
        pytest.skip("needs a GPU")
    if "hopper" in marks and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    if "huge" in marks and torch.cuda.get_device_properties(0).total_memory < 40 << 30:
        pytest.skip("needs 40 GB of GPU memory")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, request):
    """No test sees the user's tuned configs, or another test's configs or virtual clock."""
    monkeypatch.setenv("ROOFTUNE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(timer, "time", time)
    torch.manual_seed(0)
    rooftune.clear_cache()
    yield tmp_path / "home"
    if HAS_GPU:
        rooftune.clear_cache()
        torch.cuda.empty_cache()


@pytest.fixture
def device():
    """Where rooftune's own kernels run. Tensors are made there by default."""
    if HAS_GPU:
        with torch.device("cuda"):
            yield torch.device("cuda")
    else:
        pytest.importorskip("triton")
        with pretend(INTERPRETER):
            yield torch.device("cpu")


@pytest.fixture
def command(capsys):
    """Runs `rooftune` in this process, and returns its status, output and errors."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        return stopped.value.code, printed.out, printed.err

    return run
