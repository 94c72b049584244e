from dataclasses import replace

import pytest
import torch

from rooftune.core.gpu import H100, pretend


@pytest.fixture(params=["tiles", "points", "FINUFFT"])
def options(request):
    """Plan options for each way that a transform can run. Tensors are made on the right device by default."""
    if request.param == "FINUFFT":
        pytest.importorskip("finufft")
        yield {}
    else:
        request.getfixturevalue("kernels")
        yield {"config": {"method": request.param}}


@pytest.fixture
def kernels(device):
    """As `device`, but without a GPU the tile kernels run too, emulated in the interpreter."""
    if device.type == "cuda":
        yield device
    else:
        with pretend(replace(H100, sms=2)), torch.no_grad():
            yield device
