"""`rooftune.grouped_matmul`: many products of separate matrices in one launch."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from rooftune.core import trust
from rooftune.core.arrays import (
    as_kind,
    as_tensor,
    callers_stream,
    dtype_name,
    hold_jaxs,
    in_dynamo,
    kind_of,
    outside_graph,
    refuse_transforms,
    same_device,
    same_dtype,
)
from rooftune.core.cache import Cache
from rooftune.core.declaration import Call, Cost
from rooftune.core.gpu import H100, Gpu, gpu_of
from rooftune.core.keys import bucket
from rooftune.core.launch import Launch
from rooftune.core.op import Op
from rooftune.core.space import Config
from rooftune.core.views import is_lazy, materialised
from rooftune.gemm import grouped_batch, grouped_cases
from rooftune.gemm.api import matmul
from rooftune.gemm.problem import DTYPES, Operand, tolerance

Tensor = torch.Tensor
Plan = Callable[[list[int]], list[Tensor]]
"""Takes the addresses of all of a, and then all of b."""
TILES = [(128, 256, 32), (128, 128, 64), (64, 128, 32), (64, 64, 64), (64, 64, 16), (32, 32, 32)]
HOPPER = "hopper"
"""In place of a tile: the Hopper kernel, with the tile and stages that `matmul` would give the same batch."""

_plans: Cache[tuple, Plan] = Cache(256)


class Group(NamedTuple):
    gpu: Gpu | None
    dtype: torch.dtype
    pairs: tuple[tuple[Operand, Operand], ...]

    def tiles(self, tile: tuple[int, int, int]) -> int:
        return sum(-(-a.rows // tile[0]) * -(-b.columns // tile[1]) for a, b in self.pairs)

    def largest(self) -> list[int]:
        return [max(sizes) for sizes in zip(*((a.rows, b.columns, a.columns) for a, b in self.pairs), strict=True)]

    def key(self) -> str:
        sizes = "x".join(str(bucket(size)) for size in (len(self.pairs), *self.largest()))
        return f"{dtype_name(self.dtype)} {sizes}"

    def cost(self) -> Cost:
        moved = sum((a.rows + b.columns) * a.columns + a.rows * b.columns for a, b in self.pairs)
        flops = sum(2 * a.rows * a.columns * b.columns for a, b in self.pairs)
        return Cost(moved * self.dtype.itemsize, flops, self.dtype)


def describe(a: Sequence[Any], b: Sequence[Any]) -> Group:
    named = {name: as_tensor(x, name) for name, x in _named(a, b).items()}
    device, dtype, operands = same_device(named), same_dtype(named, DTYPES), []
    for name, x in named.items():
        if x.ndim != 2 or max(x.shape) >= 1 << 30:
            raise ValueError(f"{name} has shape {tuple(x.shape)}, and must be a matrix with sides below 2^30")
        operands.append(Operand(x.shape[0], x.shape[1], x.stride(0), x.stride(1), (0,), x.data_ptr() % 16 == 0))
    pairs = tuple(zip(operands[: len(a)], operands[len(a) :], strict=True))
    for i, (left, right) in enumerate(pairs):
        if left.columns != right.rows:
            raise ValueError(f"the inner dimensions of a[{i}] and b[{i}] are {left.columns} and {right.rows}")
    return Group(gpu_of(device), dtype, pairs)


def _named(a: Sequence[Any], b: Sequence[Any]) -> dict[str, Any]:
    return {f"{name}[{i}]": x for name, matrices in (("a", a), ("b", b)) for i, x in enumerate(matrices)}


def grouped_matmul(a: Sequence[Any], b: Sequence[Any], *, config: Mapping[str, Any] | None = None) -> list[Any]:
    """`[x @ y for x, y in zip(a, b)]` for matrices of one type and any sizes, with one launch for each 64."""
    if len(a) != len(b):
        raise ValueError(f"a and b must hold the same number of matrices; got {len(a)} and {len(b)}")
    both = [*a, *b]
    if not all(isinstance(x, Tensor) for x in both):
        if in_dynamo():
            return outside_graph(grouped_matmul, a, b, config=config)
        named = _named(a, b)
        with callers_stream(named.values()), nullcontext() if isinstance(a[0], Tensor) else torch._C._DisableAutocast():
            both = [as_tensor(x, name) for name, x in named.items()]
            results = grouped_matmul(both[: len(a)], both[len(a) :], config=config)
            hold_jaxs(named.values(), both[0])
            return [as_kind(x, kind_of(a[0])) for x in results]
    if not both or torch.compiler.is_compiling() or _needs_matmul(both):
        if any(x.ndim != 2 for x in both):
            raise ValueError("each item of a and b must be a matrix")
        return [matmul(x, y) for x, y in zip(a, b, strict=True)]
    refuse_transforms("rooftune.grouped_matmul")
    addresses = [x.data_ptr() for x in both]
    if 0 in addresses and any(map(is_lazy, both)):  # zeros with no memory, which are slow to look for in each matrix
        return grouped_matmul(list(map(materialised, a)), list(map(materialised, b)), config=config)
    layouts = [(x.shape, x.stride(), x.dtype, x.device) for x in both]
    key = config is None or repr(config), *layouts, *[address & 15 for address in addresses]
    plan = _plans.get(key)
    if plan is None:
        group = describe(a, b)
        chosen = OP.choose(Call(a, b), config).config
        if group.gpu is None:
            return [matmul(x, y) for x, y in zip(a, b, strict=True)]
        plan = _make_plan(group, group.gpu, chosen)
        if not trust.is_postponed(group.gpu):
            _plans.put(key, plan)
    return plan(addresses)


def _make_plan(group: Group, gpu: Gpu, config: Config) -> Plan:
    from rooftune.gemm.grouped_kernel import portable_products

    @functools.cache
    def portable() -> Launch:
        chosen = Config(_portable_default(group)) if config["tile"] == HOPPER else config
        return portable_products(group.pairs, group.dtype, gpu, chosen)

    batch = grouped_batch.as_batch(group.pairs, group.dtype, gpu) if config["tile"] == HOPPER else None
    launch = (
        grouped_batch.batched_products(batch, gpu, portable)
        if batch and grouped_batch.is_trusted(batch)
        else portable()
    )
    layouts = [((a.rows, b.columns), (max(b.columns, 1), 1)) for a, b in group.pairs]
    count, dtype, device = len(layouts), group.dtype, gpu.device

    def run(addresses: list[int]) -> list[Tensor]:
        results = [torch.empty_strided(shape, strides, dtype=dtype, device=device) for shape, strides in layouts]
        launch(addresses[:count], addresses[count:], [x.data_ptr() for x in results])
        return results

    return run


def _needs_matmul(tensors: list[Tensor]) -> bool:
    """Gradients, autocast and lazy negation are left to `matmul`, one product at a time."""
    tracking = torch.is_grad_enabled()
    autocast = torch.is_autocast_enabled("cuda" if tensors[0].is_cuda else "cpu")
    return (
        autocast or forward_ad._current_level >= 0 or any(x.is_neg() or (tracking and x.requires_grad) for x in tensors)
    )


def _fits(config: Mapping[str, Any], group: Group) -> bool:
    if config["tile"] == HOPPER:
        return True
    rows, columns, depth = config["tile"]
    shared = config["stages"] * (rows + columns) * depth * group.dtype.itemsize
    return shared <= (group.gpu or H100).shared_bytes and (group.dtype.itemsize == 2 or rows * columns * depth <= 65536)


def _suits_hopper(config: Mapping[str, Any], group: Group) -> bool:
    return config["tile"] != HOPPER or grouped_batch.as_batch(group.pairs, group.dtype, group.gpu) is not None


def _default(group: Group) -> dict[str, Any]:
    config = {"tile": HOPPER, "stages": 4}
    return config if _suits_hopper(config, group) else _portable_default(group)


def _portable_default(group: Group) -> dict[str, Any]:
    """The largest tile that the matrices fill, and that leaves few SMs idle."""
    m, n, _ = group.largest()
    valid = [config for tile in TILES if _fits(config := {"tile": tile, "stages": 4}, group)]
    for config in valid:
        tile: Any = config["tile"]
        if tile[0] < 2 * m and tile[1] < 2 * n and group.tiles(tile) >= 0.7 * (group.gpu or H100).sms:
            return config
    return valid[-1]


OP = Op(
    grouped_matmul,
    name="grouped_gemm",
    problem=describe,
    key=Group.key,
    space={"tile": [*TILES, HOPPER], "stages": [2, 3, 4]},
    constraints={
        "the tile would not fit in shared memory or in registers": _fits,
        "the Hopper kernel takes like half-precision products with rows on 16 bytes, on a Hopper GPU": _suits_hopper,
    },
    default=_default,
    reference=grouped_cases.loop,
    tolerance=lambda group: tolerance(group.dtype, group.dtype, group.largest()[2]),
    peers=grouped_cases.PEERS,
    cost=Group.cost,
    cases={name: grouped_cases.sized(name) for name in grouped_cases.BENCHMARKS},
    checks={name: grouped_cases.sized(name) for name in grouped_cases.CHECKS},
    sized=grouped_cases.sized,
    folder=grouped_cases.FOLDER,
)
