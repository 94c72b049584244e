import pytest
import torch
from support import relative_error

import rooftune
from rooftune.gemm.cases import sized
from rooftune.gemm.problem import describe
from rooftune.gemm.space import slice_of


@pytest.mark.parametrize("split", [2, 3, 16])
@pytest.mark.parametrize("dtype", ["fp16", "fp32", "fp64"])
def test_parts_are_summed_before_the_epilogue(device, dtype, split):
    a, b = sized(f"2x40x24x531:{dtype}:nt")().args
    bias, config = torch.randn(24, dtype=a.dtype), {"method": "portable", "split": split}
    for _ in range(2):  # the first call must leave the counters at zero
        result = rooftune.matmul(a, b, bias=bias, activation="relu", config=config)
        assert relative_error(result, (a.double() @ b.double() + bias).relu()) <= describe(a, b).tolerance()


@pytest.mark.parametrize(("tile", "split"), [(64, 3), (64, 16), (32, 12)])
def test_slices_of_a_tile_each_get_their_part_of_the_epilogue(device, tile, split):
    a, b = sized("70x72x531:fp16:nt")().args
    config = {"method": "portable", "block_m": tile, "block_n": tile, "block_k": 32, "split": split}
    assert slice_of(config | {"operands": "in place"}, describe(a, b))
    for _ in range(2):
        bias, out = torch.randn(72), torch.randn(70, 72).half()
        expected = a.double() @ b.double() + bias + 2 * out
        assert relative_error(rooftune.matmul(a, b, out=out, bias=bias, beta=2, config=config), expected) < 1e-3


@pytest.mark.hopper
def test_parts_that_cannot_all_run_at_once_give_the_same_bits(device):
    """Only one program fits on an SM, so on the second of the three tiles, those that wait must give up."""
    a, b = sized("192x64x65536:nt")().args
    config = {"method": "portable", "block_m": 64, "block_n": 64, "block_k": 128, "stages": 4, "split": 128}
    expected = torch.cat([rooftune.matmul(rows, b, config=config) for rows in a.split(64)])
    assert relative_error(expected, a.double() @ b.double()) < 1e-3
    streams, results = [torch.cuda.Stream() for _ in range(3)], []
    torch.cuda.synchronize()
    for stream in streams * 20:
        with torch.cuda.stream(stream):
            results.append(rooftune.matmul(a, b, config=config))
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected) for result in results)


@pytest.mark.gpu
@pytest.mark.parametrize("config", [None, {"split": 32}])
def test_halves_that_cancel_keep_float32_accuracy_and_their_bits(device, config):
    a, b = sized("64x64x8192")().args
    a, b = torch.cat([a, a], 1), torch.cat([b, -b])
    b[0] += 1
    first = rooftune.matmul(a, b, out_dtype=torch.float32, config=config)
    assert (first - a.double() @ b.double()).abs().max() < 5e-3  # parts in float16 would be off by 0.1
    assert all(torch.equal(rooftune.matmul(a, b, out_dtype=torch.float32, config=config), first) for _ in range(100))


@pytest.mark.hopper
@pytest.mark.parametrize("size", ["2048x2048x1024", "1544x1544x1024", "128x256x4096", "3x648x648x1024:fp32"])
@pytest.mark.parametrize("tile", [(64, 64), (128, 128), (192, 64)], ids=str)
def test_stream_k_where_programs_take_several_turns(device, size, tile):
    size = size.replace("648x1024:fp32", "584x1024") if tile[0] == 192 else size  # halves have at most 128 rows
    a, b = sized(size)().args
    config = {"method": "hopper", "block_m": tile[0], "block_n": tile[1], "split": 2}
    first = rooftune.matmul(a, b, config=config)
    assert relative_error(first, a.double() @ b.double()) <= describe(a, b).tolerance()
    assert all(torch.equal(rooftune.matmul(a, b, config=config), first) for _ in range(30))


def test_a_split_with_empty_parts_is_refused():
    with pytest.raises(rooftune.ConfigError, match="at least one step"):
        rooftune.matmul(torch.ones(64, 64), torch.ones(64, 64), config={"split": 64})
