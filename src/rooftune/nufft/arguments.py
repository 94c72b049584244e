"""From what a caller passes, in cuFINUFFT's conventions, to a checked problem and point set."""

import math
import operator
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rooftune.core.arrays import as_tensor, dtype_name, in_dynamo, is_array, outside_graph, same_device
from rooftune.core.gpu import gpu_of
from rooftune.core.keys import bucket
from rooftune.core.literals import literal
from rooftune.core.views import materialised
from rooftune.core.workspace import capture_id
from rooftune.nufft.problem import PointSet, Problem, Span, eps_floor, unusable

LONGEST_AXIS = 1 << 28
_LONGEST_OF_TYPE_3 = LONGEST_AXIS // 3
LOOSEST_EPS = 0.1

IGNORED_OPTIONS = frozenset(
    ["gpu_method", "gpu_sort", "gpu_kerevalmeth", "gpu_maxsubprobsize", "gpu_np", "gpu_maxbatchsize", "debug"]
    + [f"gpu_{kind}binsize{axis}" for kind in ("", "o") for axis in "xyz"]
)
"""cuFINUFFT's tuning options, which are accepted and change nothing."""

_COMPLEX = {"complex64": torch.complex64, "complex128": torch.complex128}


def _complex_type(dtype: Any) -> torch.dtype:
    name = dtype_name(dtype) if isinstance(dtype, torch.dtype) else np.dtype(dtype).name
    if name not in _COMPLEX:
        raise TypeError(f"the type must be complex64 or complex128; got {name}")
    return _COMPLEX[name]


def _integer(value: Any) -> int:
    """A size that `torch.compile` keeps open stays open."""
    return value if isinstance(value, int) else operator.index(value)


def _modes(nufft_type: int, n_modes: Any) -> tuple[int, ...]:
    if in_dynamo() and not all(isinstance(x, int) for x in (n_modes if isinstance(n_modes, Sequence) else [n_modes])):
        return outside_graph(_modes, nufft_type, n_modes)  # it takes NumPy's integers for tensors
    listed = n_modes.tolist() if is_array(n_modes) else n_modes
    try:
        sizes = tuple([_integer(size) for size in (listed if isinstance(listed, Iterable) else [listed])])
    except TypeError:
        raise ValueError(f"n_modes must be an integer or a sequence of integers; got {n_modes!r}") from None
    if nufft_type == 3:
        if isinstance(listed, Iterable) or sizes[0] not in (1, 2, 3):
            raise ValueError(f"for type 3, n_modes is the dimension: 1, 2 or 3; got {n_modes!r}")
        return (1,) * sizes[0]
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"n_modes must have 1, 2 or 3 axes; got {sizes}")
    if not all(0 <= size <= LONGEST_AXIS for size in sizes):
        raise ValueError(f"each axis may have up to 2^28 modes; got {sizes}")
    return sizes


def _reachable(eps: float, dtype: torch.dtype, longest_axis: int) -> float:
    floor = eps_floor(dtype, longest_axis)
    if eps < 0.999 * floor and not torch.compiler.is_compiling():  # the operator warns when it runs
        where = "" if floor in (1e-6, 1e-14) else f" with {longest_axis} modes along an axis"
        warnings.warn(
            f"eps={eps:g} is below the floor of {floor:.3g} for {dtype_name(dtype)}{where}, which is used instead",
            stacklevel=4,
        )
    return floor if eps < floor else min(eps, LOOSEST_EPS)


def make_problem(
    nufft_type: int, n_modes: Any, n_trans: int, eps: float, isign: int | None, dtype: Any, options: dict[str, Any]
) -> Problem:
    """The problem of a plan that has no points yet."""
    if nufft_type not in (1, 2, 3):
        raise ValueError(f"nufft_type must be 1, 2 or 3; got {nufft_type!r}")
    for name in options:
        if name not in IGNORED_OPTIONS and name not in (
            "modeord",
            "upsampfac",
            "gpu_spreadinterponly",
            "deterministic",
        ):
            raise TypeError(f"Invalid option {name!r}")
    modes, dtype, upsampling = _modes(nufft_type, n_modes), _complex_type(dtype), float(options.get("upsampfac") or 0)
    if _integer(n_trans) < 0:
        raise ValueError(f"n_trans cannot be negative; got {n_trans}")
    if not float(eps) > 0:
        raise ValueError(f"eps must be above 0; got {eps!r}")
    if options.get("modeord", 0) not in (0, 1):
        raise ValueError(f"modeord must be 0 (increasing) or 1 (FFT order); got {options['modeord']!r}")
    if upsampling and not upsampling > 1:
        raise ValueError(f"upsampfac must be above 1, or 0 to leave it open; got {upsampling}")
    spread_only = bool(options.get("gpu_spreadinterponly"))
    if spread_only and nufft_type == 3:
        raise ValueError("gpu_spreadinterponly is for types 1 and 2")
    if spread_only and 0 in modes:
        raise ValueError(f"with gpu_spreadinterponly, n_modes is the grid, and cannot be empty; got {modes}")
    return Problem(
        int(nufft_type),
        modes,
        _integer(n_trans),
        _reachable(float(eps), dtype, max(modes)),
        sign=(-1 if nufft_type == 2 else 1) if isign is None else -1 if isign < 0 else 1,
        dtype=dtype,
        fft_order=bool(options.get("modeord")),
        spread_only=spread_only,
        upsampling=upsampling or (2.0 if spread_only else None),
        deterministic=bool(options.get("deterministic")),
    )


def options_text(problem: Problem, config: Mapping[str, Any] | None) -> str:
    """The options that would make this problem, and the config, in a form that an operator can take."""
    options = {
        "config": config,
        "modeord": int(problem.fft_order),
        "upsampfac": problem.upsampling,
        "gpu_spreadinterponly": problem.spread_only,
        "deterministic": problem.deterministic,
    }
    return literal(options)


def _coordinates(given: tuple, names: str, problem: Problem) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    real = problem.real
    for axis, (name, array) in enumerate(zip(names, given, strict=True)):
        if axis >= problem.dim:
            if array is not None and as_tensor(array, name).numel():
                raise TypeError(f"the plan has {problem.dim} dimensions, and {name} was given")
            continue
        if array is None:
            raise TypeError(f"a type {problem.type} plan with {problem.dim} dimensions needs {name}")
        values = as_tensor(array, name)
        if values.dtype != real:
            raise TypeError(
                f"{name} is {dtype_name(values.dtype)}, and {dtype_name(problem.dtype)} needs {dtype_name(real)}"
            )
        if not (values.ndim == 1 or (values.ndim == 2 and len(values))) or (found and values.shape != found[0].shape):
            wanted = f"the shape of {names[0]}" if found else "shape (points,), or (sets, points) for one set or more"
            raise TypeError(f"{name} must have {wanted}; got shape {tuple(values.shape)}")
        found.append(values)
    return found


def checked_coordinates(
    problem: Problem, points: tuple, targets: tuple
) -> tuple[list[torch.Tensor], list[torch.Tensor], tuple[int, int, int]]:
    """x, y, z and s, t, u as tensors, and the numbers of sets (0 for a single one), points and targets."""
    sources = _coordinates(points, "xyz", problem)
    others = _coordinates(targets, "stu", problem) if problem.type == 3 else []
    sets = sources[0].shape[0] if sources[0].ndim == 2 else 0
    if others and others[0].ndim == 2:
        if sets and sets != others[0].shape[0]:
            raise TypeError(f"there are {sets} sets of points and {len(others[0])} of targets")
        sets = others[0].shape[0]
    return sources, others, (sets, sources[0].shape[-1], others[0].shape[-1] if others else 0)


def make_point_set(problem: Problem, points: Sequence[torch.Tensor], targets: Sequence[torch.Tensor]) -> PointSet:
    """From one set of checked coordinates. Only type 3 waits for the GPU, to learn their extents."""
    gpu = gpu_of(same_device(dict(zip("xyz"[: len(points)] + "stu", (*points, *targets), strict=False))))
    problem = problem._replace(points=points[0].shape[0], targets=targets[0].shape[0] if targets else 0, gpu=gpu)
    given = PointSet(problem, tuple(map(materialised, points)), tuple(map(materialised, targets)))
    if problem.type != 3:
        return given
    if gpu and capture_id(gpu.index):
        raise RuntimeError("a type 3 setpts cannot be captured in a CUDA graph: its grid depends on the coordinates")
    return _with_spans(given)


def _with_spans(given: PointSet) -> PointSet:
    problem, dim = given.problem, given.problem.dim
    ends = [
        end
        for values in given.points + given.targets
        for end in (values.aminmax() if len(values) else values.new_zeros(2))
    ]
    bounds = np.reshape(torch.stack(ends).tolist(), (2, dim, 2))
    for limits, coordinates, names in zip(bounds, (given.points, given.targets), ("xyz", "stu"), strict=True):
        if not np.isfinite(limits).all():
            raise unusable(coordinates, math.inf, names)
    spans, modes = [], []
    for (low, high), (first, last) in zip(*bounds.tolist(), strict=True):
        centre, target_centre = low / 2 + high / 2, first / 2 + last / 2
        reach, band = max(high - centre, centre - low), max(last - target_centre, target_centre - first)
        reach = max(reach, 1 / band if band > 1e-290 else 1.0)
        spans.append(Span(centre, reach, target_centre))
        modes.append(max(1.0, 2 * reach * band / math.pi))

    # The smallest grid that could do has 1.25² cells per mode along each axis.
    needed = math.prod(1.25**2 * size for size in modes) * 8
    room = problem.gpu.memory_bytes if problem.gpu else 1 << 40
    if needed > room or max(modes) > _LONGEST_OF_TYPE_3:
        raise too_large(tuple(modes), needed)
    sizes = tuple(bucket(math.ceil(size), per_octave=16) for size in modes)
    problem = problem._replace(
        modes=sizes, eps=_reachable(problem.eps, problem.dtype, 4 * max(sizes))
    )  # upsampled twice
    return PointSet(problem, given.points, given.targets, tuple(spans))


def too_large(modes: tuple[float, ...], needed: float) -> ValueError:
    long = max(modes) > _LONGEST_OF_TYPE_3
    cause = f"and an axis cannot fit more than {_LONGEST_OF_TYPE_3:.3g} modes" if long else "which cannot fit"
    return ValueError(
        f"this type 3 transform needs a grid of at least {needed / 1e9:.3g} GB, {cause}: the extent of the "
        f"points times that of the targets amounts to {' × '.join(f'{size:.3g}' for size in modes)} modes. "
        "Split the points or the targets into compact groups, and add the results."
    )
