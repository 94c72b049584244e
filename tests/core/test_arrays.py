import numpy as np
import pytest
import torch
from support import run_script

import rooftune
from rooftune import stream

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x[::-1, ::-1],
        lambda x: x.astype(">f8"),
        lambda x: np.broadcast_to(x[0], x.shape),
        np.asfortranarray,
    ],
)
def test_numpy_in_and_out(view):
    a = view(RANDOM.normal(size=(6, 6)))
    result = rooftune.matmul(a, a)
    assert type(result) is np.ndarray
    np.testing.assert_allclose(result, a @ a)
    np.testing.assert_allclose(stream.dot(a, a), (a * a).sum())


def test_numpy_out_is_written_even_backwards():
    a, out = RANDOM.normal(size=9), np.zeros(9)[::-1]
    assert stream.mul(a, 2, out=out) is out
    assert stream.nstream(out, a, a, 1) is out
    np.testing.assert_allclose(out, 4 * a)


def test_arrays_that_cannot_be_used_are_refused():
    a = np.ones(3)
    with pytest.raises(ValueError, match="out is read-only"):
        stream.copy(a, out=np.broadcast_to(a, 3))
    with pytest.raises(TypeError, match="masked array"):
        stream.copy(np.ma.masked_equal(a, 1))
    with pytest.raises(TypeError, match="DLPack"):
        stream.copy(np.array(["x"]))


@pytest.mark.gpu
def test_cupy_in_and_out_on_cupys_stream():
    cupy = pytest.importorskip("cupy")
    spin = cupy.RawKernel(
        'extern "C" __global__ void spin() { long long t = clock64(); while (clock64() - t < 100000000); }', "spin"
    )
    a = cupy.zeros((256, 256), dtype=cupy.float16)
    rooftune.matmul(a, a)
    a.fill(0)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        spin((1,), (1,), ())
        a.fill(1)
        result = rooftune.matmul(a, a)
        assert isinstance(result, cupy.ndarray)
        assert (result == 256).all()
    ramp = cupy.arange(100.0)
    assert stream.add(ramp, ramp[::-1]).tolist() == [99] * 100
    assert stream.copy(ramp, out=ramp[::-1]).tolist() == list(range(100))


@pytest.mark.gpu
@pytest.mark.parametrize("side", [False, True])
def test_warm_calls_on_cupy_arrays_follow_their_views_and_options(side):
    cupy = pytest.importorskip("cupy")
    a, b = cupy.asarray(RANDOM.normal(size=(2, 40, 40)))
    views = [a, a.T, a[::-1], b, cupy.broadcast_to(a[0], a.shape), cupy.append(0, a)[1:].reshape(a.shape)]
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) if side else cupy.cuda.Stream.null, torch.autocast("cuda"):
        for x in views * 2:
            out, both = cupy.ones((40, 40)).T, b.copy()
            for result, expected in [
                (rooftune.matmul(x, b), x @ b),
                (rooftune.matmul(x.astype("f"), b.astype("f"), alpha=3, bias=b[0]), 3 * x @ b + b[0]),
                (rooftune.matmul(x, b, out=out, beta=2, activation="relu"), (x @ b + 2).clip(0)),
                (rooftune.matmul(x, both, out=both).copy(), x @ b),
                (stream.triad(x, both, 2, out=both).copy(), x + 2 * x @ b),
                (stream.copy(both.T, out=both), (x + 2 * x @ b).T),
                (stream.mul(x, 0.5), x / 2),
                (stream.dot(x, b), (x * b).sum()),
            ]:
                assert type(result) is cupy.ndarray
                cupy.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-4)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    with pytest.raises(TypeError, match="b must be"):
        stream.add(a, None)
    with pytest.raises(ValueError, match="inner dimensions"):
        rooftune.matmul(a, b[:3])


@pytest.mark.gpu
def test_cupys_graph_capture():
    cupy = pytest.importorskip("cupy")
    x = cupy.ones(1 << 20)
    with cupy.cuda.Stream(non_blocking=True) as side:
        side.begin_capture()
        total = stream.dot(x, x)
        graph = side.end_capture()
        rooftune.clear_cache()
        x.fill(2)
        graph.launch()
        assert float(total) == 4 << 20


def test_jax_in_and_out(tmp_path):
    pytest.importorskip("jax")
    printed = run_script(
        tmp_path,
        """
        import jax, jax.numpy as jnp, rooftune

        a = jnp.ones((128, 128), jnp.bfloat16) * 2
        result = rooftune.matmul(a, a)
        assert isinstance(result, jax.Array) and result.devices() == a.devices()
        print(result.dtype, result.min(), result.max(), rooftune.stream.dot(a, a))
        try:
            rooftune.stream.copy(a, out=a)
        except ValueError as error:
            print(error)
        """,
        XLA_PYTHON_CLIENT_PREALLOCATE="false",
    )
    assert printed.splitlines() == ["bfloat16 512 512 65536.0", "out is read-only, as all JAX arrays are"]


def test_a_sparse_tensor_is_refused():
    with pytest.raises((TypeError, RuntimeError), match=r"dense|storage"):
        stream.copy(torch.eye(3).to_sparse())


def test_cpu_calls_need_neither_triton_nor_the_heavy_libraries(tmp_path):
    printed = run_script(
        tmp_path,
        """
        import sys

        sys.modules["triton"] = None
        import torch, rooftune

        print(sorted({"scipy", "sklearn", "rich", "typer", "finufft", "matplotlib"} & sys.modules.keys()))
        print(rooftune.matmul(torch.ones(2), torch.ones(2)).item())
        """,
    )
    assert printed.splitlines() == ["[]", "2.0"]
