from collections import Counter
from types import SimpleNamespace

import pytest
from support import python

from rooftune.core.gpu import H100
from rooftune.core.toolchain import Launched, Resources
from rooftune.measure import occupancy


@pytest.mark.parametrize(
    ("registers", "shared", "warps", "resident", "limit"),
    [
        (32, 0, 8, 8, "threads and registers"),
        (24, 0, 1, 32, "program slots"),
        (168, 1024, 4, 3, "registers"),
        (40, 100 << 10, 4, 2, "shared memory"),
        (255, 0, 16, 0, "registers"),
    ],
)
def test_occupancy_and_waves(monkeypatch, registers, shared, warps, resident, limit):
    monkeypatch.setattr(occupancy, "resources", lambda _: Resources("k", registers, 0, shared, warps, Counter()))
    use = occupancy.kernel_use(Launched(SimpleNamespace(), 132 * max(1, resident) + 32, False), H100)
    assert (use.resident, use.limited_by, use.idle_sms) == (resident, limit, 100)
    assert use.occupancy == resident * warps / 64


@pytest.mark.parametrize(
    ("arguments", "kernel"),
    [("gemm --size 1024x1024x2048", "hopper_matmul"), ("nufft --size 64x64:m=1e5", "spread_tiles")],
)
def test_the_static_half_needs_no_gpu(arguments, kernel):
    pytest.importorskip("triton")
    done = python("-m", "rooftune", "explain", *arguments.split(), CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stderr
    assert all(text in done.stdout for text in (kernel, "there is no GPU", "config={", "occupancy", "idle SMs"))
    assert "time:" not in done.stdout
