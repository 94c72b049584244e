from dataclasses import replace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import run_script

import rooftune
from rooftune.core.gpu import H100, pretend
from rooftune.gemm import rule
from rooftune.gemm.api import OP
from rooftune.gemm.cases import sized

SMALL_CARD = replace(H100, name="a small card", capability=(8, 6), sms=28, shared_bytes=101376)
sizes = st.integers(0, 20000) | st.integers(1, 2000).map(lambda n: 8 * n)


@settings(max_examples=100)
@example(H100, (1, 0, 8, 8), "fp16", "nn")
@given(
    st.sampled_from([H100, SMALL_CARD]),
    st.tuples(st.integers(1, 9), sizes, sizes, sizes),
    st.sampled_from(["fp16", "bf16", "fp32", "fp64"]),
    st.sampled_from(["nn", "nt", "tn", "tt"]),
)
def test_the_default_rule_always_gives_a_valid_config(gpu, shape, dtype, layout):
    with pretend(gpu), torch.device("meta"):
        call = rooftune.Call(*sized(f"{'x'.join(map(str, shape))}:{dtype}:{layout}")().args)
        config = OP.choose(call).config
        assert OP.refusal(config, OP.describe(call)) is None


@pytest.mark.parametrize("case", ["{}x776x1032:bf16:nt:bias", "776x1032x{}:bf16:tn"])
def test_close_counts_of_tokens_share_the_default_rules_work(monkeypatch, case):
    modelled = set()
    monkeypatch.setattr(rule, "microseconds", lambda config, problem: modelled.add(problem) or 1.0)
    with pretend(replace(H100, name="a card of this test's own")), torch.device("meta"):
        for tokens in range(1025, 1153):
            call = sized(case.format(tokens))()
            assert OP.refusal(OP.choose(call).config, OP.describe(call)) is None
    assert len(modelled) == 2


def test_the_hopper_kernel_compiles_with_wgmma_and_tma_and_without_spills(tmp_path):
    pytest.importorskip("triton")
    printed = run_script(
        tmp_path,
        """
        import rooftune
        from rooftune.core import toolchain
        from rooftune.core.gpu import H100
        from rooftune.gemm.cases import sized

        with toolchain.record_launches(compile_for=H100) as launches:
            for name in ("nn", "nt:bf16", "tn", "tt:bf16"):
                rooftune.matmul(*sized(f"2048x2048x512:{name}")().args, config={"method": "hopper"})
            for block_m, block_n in ((64, 64), (64, 256), (128, 128), (256, 128)):
                config = {"method": "hopper", "block_m": block_m, "block_n": block_n, "stages": 3, "split": 1}
                rooftune.matmul(*sized("2x512x512x512")().args, config=config)
            for name in ("relu", "gelu"):
                config = {"method": "hopper", "block_m": 128, "block_n": 256, "split": 1}
                sized(f"2048x2048x512:bf16:nt:bias:{name}")().to(rooftune.matmul, config=config)
        for launch in launches:
            used = toolchain.resources(launch.compiled)
            assert launch.gluon and used.spill_bytes == 0 and used.shared_bytes <= H100.shared_bytes, used
            assert all(used.instructions[name] for name in ("HGMMA", "UTMALDG", "UTMASTG")), used
            assert "swizzlingByteWidth = 128" in launch.compiled.asm["ttgir"]
        print(len(launches))
        """,
    )
    assert printed.split() == ["10"]


def test_a_float64_result_of_narrower_operands_compiles(tmp_path):
    pytest.importorskip("triton")
    printed = run_script(
        tmp_path,
        """
        import rooftune
        from rooftune.core import toolchain
        from rooftune.core.gpu import H100
        from rooftune.gemm.cases import sized

        for dtype in ("fp16", "fp32"):
            with toolchain.record_launches(compile_for=H100) as launches:
                sized(f"2048x2048x1024:{dtype}:out=fp64")().to(rooftune.matmul)
            print(any(toolchain.resources(launch.compiled).name.endswith("matmul") for launch in launches))
        """,
    )
    assert printed.split() == ["True", "True"]


def test_operands_that_tma_can_read_are_not_copied():
    with pretend(H100), torch.device("meta"):
        assert OP.choose(sized("3000x3000x3000:nt")()).config["operands"] == "in place"
        assert OP.choose(sized("3001x3001x3001:nt")()).config["operands"] == "realigned"


def test_the_default_makes_no_copy_that_would_fill_the_card():
    with pretend(replace(SMALL_CARD, memory_bytes=24 << 30)), torch.device("meta"):
        kinds = [OP.choose(sized(f"{m}x2056x12515:fp32")()).config["operands"] for m in (26215, 262152)]
    assert kinds == ["halves", "in place"]
