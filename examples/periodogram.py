"""A Lomb-Scargle periodogram of unevenly spaced observations, from two type 1 transforms.

python examples/periodogram.py [PICTURE]
"""

import math
import sys

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.signal import lombscargle

from rooftune import nufft


def periodogram(times, values, step, count):
    """The power at the angular frequencies step, 2·step, …, count·step."""

    def sums(weights, step):
        """Σ weights·exp(iωt). The modes are centred on 0, so the weights carry the middle frequency."""
        shifted = weights * torch.exp(1j * (count // 2 + 1) * step * times)
        return nufft.nufft1d1(step * times, shifted, count, eps=1e-10)

    signal, window = sums(values, step), sums(torch.ones_like(values), 2 * step)
    signal *= torch.exp(-0.5j * window.angle())  # the shift in time that makes sine and cosine orthogonal
    return signal.real**2 / (len(times) + window.abs()) + signal.imag**2 / (len(times) - window.abs())


torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
PERIOD, NIGHTS, COUNT = 2.718, 1000, 20_000

times = torch.randint(NIGHTS, (600,)) + 0.35 * torch.rand(600)  # in days, and only at night
values = torch.sin(2 * math.pi * times / PERIOD) + 1.5 * torch.randn(600)
values -= values.mean()
step = 2 * math.pi / (10 * NIGHTS)
power = periodogram(times, values, step, COUNT).cpu().numpy()

frequencies = step * np.arange(1, COUNT + 1)
scipys = lombscargle(times.cpu().numpy(), values.cpu().numpy(), frequencies)
period = 2 * math.pi / frequencies[power.argmax()]
print(f"period {period:.4f} days; planted {PERIOD}")
print(f"largest difference from SciPy's, over the peak: {np.abs(power - scipys).max() / scipys.max():.1e}")

figure = Figure((10, 3.7), layout="constrained")
spectrum, folded = figure.subplots(1, 2, width_ratios=(2, 1))
spectrum.plot(frequencies / (2 * math.pi), power, linewidth=0.6)
spectrum.set(
    xlabel="cycles a day", ylabel="power", title=f"The peak is at {period:.3f} days; the others are its aliases"
)
folded.plot((times.cpu() / period) % 1, values.cpu(), ".", markersize=3)
folded.set(xlabel="phase", title="Folded at that period")
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "periodogram.png")
