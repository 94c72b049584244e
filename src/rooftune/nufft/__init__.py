"""Non-uniform FFTs with cuFINUFFT's Python API: `import rooftune.nufft as cufinufft`."""

import sys

from rooftune.nufft import applications, declaration  # noqa: F401  (they register the ops)
from rooftune.nufft.plan import Plan
from rooftune.nufft.simple import (
    nufft1d1,
    nufft1d2,
    nufft1d3,
    nufft2d1,
    nufft2d2,
    nufft2d3,
    nufft3d1,
    nufft3d2,
    nufft3d3,
)

__version__ = "2.5.1"
"""The release of cuFINUFFT whose API this is. Packages that import cufinufft compare it."""

__all__ = [
    "Plan",
    "install",
    "nufft1d1",
    "nufft1d2",
    "nufft1d3",
    "nufft2d1",
    "nufft2d2",
    "nufft2d3",
    "nufft3d1",
    "nufft3d2",
    "nufft3d3",
]


def install() -> None:
    """Make `import cufinufft` give this module. Call it before importing a package that uses cuFINUFFT."""
    sys.modules["cufinufft"] = sys.modules[__name__]
