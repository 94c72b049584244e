"""Landau damping by particle-in-Fourier: the field lives in modes, and no grid smooths the particles.

python examples/landau_damping.py [PICTURE]

Units are the plasma frequency and the Debye length. At k = 0.5, theory gives a damping rate of 0.153.
"""

import math
import sys

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.signal import find_peaks

from rooftune import nufft

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
torch.set_default_dtype(torch.float64)
K, RIPPLE, MODES, DT, STEPS = 0.5, 0.01, 16, 0.1, 200

# A quiet start: beams at the Maxwellian's quantiles, each with its particles evenly spaced.
beams, per_beam = 8192, 16
velocity = torch.special.ndtri((torch.arange(beams) + 0.5) / beams).repeat_interleave(per_beam)
phase = ((torch.arange(per_beam) + (torch.arange(beams)[:, None] * 0.618034) % 1) * (2 * math.pi / per_beam)).flatten()
phase -= RIPPLE * phase.sin()  # a position is a phase k·x, and the density is now 1 + RIPPLE·cos(k·x)
charges = torch.full_like(phase, 1 / len(phase))

wavenumbers = K * (torch.arange(MODES) - MODES // 2)
gauss = torch.where(wavenumbers == 0, 0, 1 / wavenumbers) * -1j  # from the density's modes to the force's
plan = nufft.Plan(1, MODES, eps=1e-8, isign=-1, dtype="complex128")
history = []
for step in range(STEPS):
    plan.setpts(phase, check=False)
    field = gauss * plan.execute(charges)
    velocity += (DT if step else DT / 2) * plan.execute_adjoint(field, real=True)
    phase += K * DT * velocity
    history.append(field[MODES // 2 + 1].abs())

time, amplitude = DT * np.arange(STEPS), torch.stack(history).cpu().numpy()
peaks = find_peaks(amplitude)[0][1:]  # the first still holds the modes that die faster
slope, offset = np.polyfit(time[peaks], np.log(amplitude[peaks]), 1)
print(f"damping rate {-slope:.4f}; theory 0.1533")

figure = Figure((7, 4), layout="constrained")
axes = figure.subplots()
axes.semilogy(time, amplitude, label="simulation")
axes.semilogy(time, np.exp(offset + slope * time), "--", label=f"fit: rate {-slope:.3f} (theory 0.153)")
axes.set(xlabel="time", ylabel="|E| of the first mode", title=f"Landau damping at k = {K}")
axes.legend()
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "landau_damping.png")
