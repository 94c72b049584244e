"""Multi-coil radial MRI of a phantom, reconstructed by conjugate gradients.

python examples/radial_mri.py [PICTURE]
"""

import math
import sys

import torch
from matplotlib.figure import Figure

from rooftune import nufft

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)
SIZE, COILS, SPOKES, STEPS = 128, 8, 34, 30  # a sixth of the spokes that one coil would need

down, across = torch.meshgrid([torch.linspace(-1, 1, SIZE)] * 2, indexing="ij")
ELLIPSES = [  # brightness, centre, half axes, tilt
    (1.0, 0.0, 0.0, 0.72, 0.9, 0.0),
    (-0.6, 0.0, 0.01, 0.65, 0.82, 0.0),
    (-0.3, -0.2, -0.05, 0.11, 0.33, -0.3),
    (-0.3, 0.21, -0.05, 0.09, 0.28, 0.3),
    (0.25, 0.0, -0.52, 0.2, 0.13, 0.0),
    *((0.4, 0.16 * place, 0.55, 0.035 + 0.007 * place, 0.035 + 0.007 * place, 0.0) for place in range(-2, 3)),
]
phantom = torch.zeros(SIZE, SIZE)
for brightness, left, top, width, height, tilt in ELLIPSES:
    turned = torch.complex(across - left, down - top) * complex(math.cos(tilt), -math.sin(tilt))
    phantom += brightness * torch.sigmoid(
        2 * SIZE * min(width, height) * (1 - torch.hypot(turned.real / width, turned.imag / height))
    )

# Coils on a ring. Each sees the near side best, and adds a phase.
ring = torch.polar(torch.tensor(1.4), torch.arange(COILS) * (2 * math.pi / COILS))
maps = 1 / (torch.complex(across, down) - ring[:, None, None])
maps /= maps.norm(dim=0)

angles = torch.arange(SPOKES)[:, None] * (math.pi / SPOKES)
radii = (torch.arange(2 * SIZE) / SIZE - 1) * math.pi
plan = nufft.Plan(2, (SIZE, SIZE), n_trans=COILS, eps=1e-4)
plan.setpts((radii * angles.cos()).flatten(), (radii * angles.sin()).flatten())
samples = plan.execute(maps * phantom)
samples += 0.002 * samples.abs().mean() * torch.randn_like(samples)

# Solve Σ Sᴴ Aᴴ W A S x = Σ Sᴴ Aᴴ W y over the coils. The steps need no NUFFT.
weights = plan.density_weights()
normal = plan.normal(weights)
gridded = (maps.conj() * plan.execute_adjoint(weights * samples)).sum(0)
image, residual, direction = torch.zeros_like(gridded), gridded, gridded
for _ in range(STEPS):
    product = (maps.conj() * normal(maps * direction)).sum(0)
    size = residual.norm() ** 2
    step = size / (direction.conj() * product).sum().real
    image, residual = image + step * direction, residual - step * product
    direction = residual + residual.norm() ** 2 / size * direction

figure = Figure((10, 3.7), layout="constrained")
pictures = {"Phantom": phantom, "Gridding": gridded, "Conjugate gradients": image}
for axes, (title, picture) in zip(figure.subplots(1, 3), pictures.items(), strict=True):
    if picture is not phantom:
        title += f": error {(picture - phantom).norm() / phantom.norm():.1%}"
        print(title)
    axes.imshow(picture.abs().cpu(), cmap="gray", vmin=0, vmax=1)
    axes.set(title=title, xticks=[], yticks=[])
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "radial_mri.png")
