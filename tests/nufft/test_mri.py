"""The mri-nufft backend, against that package's own FINUFFT backend."""

import importlib

import numpy as np
import pytest
import torch

mrinufft = pytest.importorskip("mrinufft")
pytest.importorskip("finufft")
mri = importlib.import_module("rooftune.nufft.mri")
pytestmark = pytest.mark.filterwarnings("ignore:Samples will be rescaled")


def noise(*shape):
    return torch.randn(*shape, dtype=torch.complex128, device="cpu").numpy()


def both(shape, samples=None, **options):
    samples = (
        torch.rand(3, 40, len(shape), dtype=torch.float64, device="cpu").numpy() - 0.5 if samples is None else samples
    )
    return [mrinufft.get_operator(name)(samples, shape, eps=1e-9, **options) for name in ("rooftune", "finufft")]


def assert_same(ours, theirs, tolerance=1e-7):
    assert (type(ours), ours.shape, ours.dtype) == (type(theirs), theirs.shape, theirs.dtype)
    assert np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs)


@pytest.mark.parametrize("shape", [(12, 9), (6, 5, 8)])
@pytest.mark.parametrize(
    ("batches", "coils", "sense"), [(1, 1, False), (1, 3, False), (1, 3, True), (2, 3, True), (2, 1, False)]
)
@pytest.mark.parametrize("squeeze", [True, False])
def test_the_same_results(monkeypatch, shape, batches, coils, sense, squeeze):
    monkeypatch.setattr(mri, "_CHUNK", 500)
    density = noise(120).real.copy() ** 2 if squeeze else False
    options = {"n_batchs": batches, "n_coils": coils, "squeeze_dims": squeeze, "density": density}
    ours, theirs = both(shape, smaps=noise(coils, *shape) if sense else None, **options)
    image, kspace = noise(*theirs.img_full_shape), noise(*theirs.ksp_full_shape)
    assert_same(ours.op(image), theirs.op(image))
    assert_same(ours.adj_op(kspace), theirs.adj_op(kspace))
    expected = theirs.adj_op(theirs.op(image).reshape(kspace.shape) - kspace)
    assert_same(ours.data_consistency(image, kspace), expected)


def test_on_rooftunes_kernels_with_tensors_new_maps_and_new_samples(device):
    samples = torch.rand(50, 2, device="cpu").numpy() - 0.5
    ours, theirs = (
        mrinufft.get_operator(name)(samples, (8, 6), n_coils=2, eps=1e-4) for name in ("rooftune", "finufft")
    )
    image = noise(8, 6).astype(np.complex64)
    for _ in range(2):
        theirs.smaps = noise(2, 8, 6).astype(np.complex64)
        ours.smaps = torch.from_numpy(theirs.smaps)
        ours.samples = theirs.samples = 6 * samples[np.random.default_rng(0).permutation(50)]
        result = ours.op(torch.from_numpy(image).to(device))
        assert result.device.type == device.type
        assert_same(result.cpu().numpy(), theirs.op(image), 1e-3)
    out = np.full((2, 50), np.nan, np.complex64)
    assert ours.op(image, out) is out
    assert_same(out, theirs.op(image), 1e-3)


def test_maps_and_density_that_are_converted_follow_assignments_and_gradients():
    samples, image = torch.rand(50, 2).numpy() - 0.5, torch.ones(8, 6, dtype=torch.complex64)
    operator = mri.Operator(samples, (8, 6), np.ones(50), n_coils=2, smaps=noise(2, 8, 6))
    before = operator.adj_op(operator.op(image))
    operator.smaps *= 2
    operator.density *= 2
    torch.testing.assert_close(operator.adj_op(operator.op(image)), 8 * before)
    operator.smaps = maps = torch.from_numpy(operator.smaps).requires_grad_()
    with torch.no_grad():
        operator.op(image)
    operator.op(image).abs().sum().backward()
    assert maps.grad.any()


def test_training_may_follow_validation():
    samples, image = torch.rand(50, 2).numpy() - 0.5, torch.ones(8, 6, dtype=torch.complex64)
    operator = mri.Operator(samples, (8, 6), np.ones(50), n_coils=2, smaps=noise(2, 8, 6))
    with torch.inference_mode():
        operator.adj_op(operator.op(image))
    operator.adj_op(operator.op(image.requires_grad_())).abs().sum().backward()
    assert image.grad.any()


def test_the_plan_for_the_trajectorys_gradient():
    ours, theirs = both((8, 6), n_coils=2, smaps=noise(2, 8, 6))
    theirs._make_plan_grad()
    image = noise(8, 6)
    with ours.grad_traj_plan(), theirs.grad_traj_plan():
        assert_same(ours.op(image), theirs.op(image))
    assert_same(ours.op(image), theirs.op(image))


def test_density_and_the_solvers_that_are_built_on_a_backend():
    samples = mrinufft.initialize_2D_radial(80, 64, in_out=True).astype(np.float64)
    k, j = np.meshgrid(*[np.arange(32) - 16.0] * 2)
    image = np.exp(-(k**2 + j**2) / 20).astype(np.complex128)
    compensated = mrinufft.get_operator("rooftune")(samples, (32, 32), density=True)
    assert_same(compensated.adj_op(compensated.op(image)), image, 0.06)
    ours, theirs = both((32, 32), samples)
    assert_same(*(x.pinv_solver(theirs.op(image), max_iter=5, progressbar=False) for x in (ours, theirs)), 1e-5)
