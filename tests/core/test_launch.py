"""A first launch that fails must not spoil the next."""

from types import SimpleNamespace
from unittest import mock

import pytest

from rooftune.core import toolchain

triton = pytest.importorskip("triton")


def test_a_kernel_whose_load_failed_is_loaded_again(monkeypatch):
    launcher = SimpleNamespace(launch=mock.Mock(), launch_pdl=False, arg_annotations=(), kernel_signature=b"")
    launcher.global_scratch_size = launcher.profile_scratch_size = 0
    driver = mock.Mock(launcher_cls=lambda *_: launcher)
    driver.get_current_target.return_value.warp_size = 32
    driver.utils.get_device_properties.return_value = {"max_shared_mem": 1 << 16}
    driver.utils.load_binary.side_effect = [MemoryError, ("module", "function", 32, 0, 1024)]
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    compiled = object.__new__(triton.compiler.CompiledKernel)
    unset = "module", "function", "_run", "src", "name", "kernel", "packed_metadata", "metadata_group", "hash"
    vars(compiled).update(dict.fromkeys(unset), metadata=SimpleNamespace(shared=0, num_warps=4, warp_size=32))
    with pytest.raises(MemoryError):
        toolchain.raw_launcher(compiled, 1, ())
    toolchain.raw_launcher(compiled, 1, ())(0, ())
    assert "function" in launcher.launch.call_args.args
    compiled.module = None  # there is nothing to unload


def test_a_compilation_that_was_interrupted_is_made_again(monkeypatch):
    monkeypatch.setattr(triton.runtime.driver, "_active", mock.Mock())
    finished = toolchain.in_background(mock.Mock(), mock.Mock(side_effect=[OSError, "compiled"]))
    assert finished() == "compiled"
