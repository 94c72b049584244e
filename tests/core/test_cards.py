import pytest
from support import run_script

CARDS = {"sm_80": ((8, 0), 166912), "sm_86": ((8, 6), 101376), "sm_89": ((8, 9), 101376), "sm_120": ((12, 0), 101376)}


@pytest.mark.parametrize("card", CARDS)
def test_the_default_paths_compile_for_other_cards_within_their_shared_memory(tmp_path, card):
    pytest.importorskip("triton")
    capability, shared = CARDS[card]
    printed = run_script(
        tmp_path,
        f"""
        from rooftune.core import toolchain
        from rooftune.core.gpu import Gpu
        from rooftune.core.op import registry
        from rooftune.measure.inputs import build

        gpu = Gpu("{card} A100", {capability}, 100, {shared}, 1536, 6 << 20, 16 << 30)
        for name, sizes in {{
            "gemm": "4096x4096x256:bf16:nt 2048x2048x2048:fp32 99x99x99:fp32 1x999x999"
            " 1024x1024x256:fp64 64x64x16384:fp16:nt:out=fp32",
            "grouped_gemm": "8x1024x1024x256:fp16",
            "nufft": "32x32x32:m=2e5:eps=1e-5 32x32:m=1e4:c128:eps=1e-9:type2",
            "stream.dot": "2^20:fp64",
        }}.items():
            for size in sizes.split():
                with toolchain.record_launches(compile_for=gpu) as launches:
                    build(registry[name].sized(size)).to(registry[name])
                print(max(launch.compiled.metadata.shared for launch in launches))
        """,
    )
    used = [*map(int, printed.split())]
    assert len(used) == 10
    assert 32 << 10 < max(used) <= shared
