"""Everything that depends on Triton's release. Nothing else in the package asks for it."""

import functools
import hashlib
import importlib
import inspect
import linecache
import math
import os
import re
import subprocess
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any
from unittest import mock

from rooftune.core.cache import clear_cache
from rooftune.core.gpu import Gpu, pretend

INSTALLED = find_spec("triton") is not None
"""Triton exists for Linux only. Without it, calls on CPU arrays still work."""

if INSTALLED:
    import triton

VERSION: str = triton.__version__ if INSTALLED else "none"
RELEASE = tuple(int(part) for part in re.findall(r"\d+", VERSION)[:2])
INTERPRETING: bool = INSTALLED and bool(triton.knobs.runtime.interpret)

RAN_ON_HOPPER = RELEASE in [(3, 6)]
"""Whether all GPU tests have passed with this release. With any other, each fast path has a trial before its use."""

KNOWN_LAUNCHER = RELEASE <= (3, 9)
"""Whether the launcher's private calling convention is one that `raw_launcher` knows."""

OPTIONS = {"enable_fp_fusion": True}
"""Options for every kernel. From 3.9 a multiply and an add are fused only on request."""

FLOAT64_DESCRIPTORS = RELEASE < (3, 7)
"""Whether a TMA descriptor may have a 64-bit type."""

FLOAT64_MMA_ROWS = 8 if RELEASE >= (3, 8) else 16
"""Rows of the float64 tensor-core instruction that `tl.dot` becomes."""


def gluon_copies() -> tuple[Any, Any]:
    """Gluon's TMA load and store, which were renamed in 3.8."""
    from triton.experimental.gluon.language.nvidia.hopper import tma

    if RELEASE >= (3, 8):
        return tma.async_load, tma.async_store
    return tma.async_copy_global_to_shared, tma.async_copy_shared_to_global


_loading = threading.Lock()


def raw_launcher(compiled: Any, grid: int, fixed: tuple) -> Callable[[int, tuple], None]:
    """A function of a stream and the leading arguments that enters Triton's C launcher at once.

    Pointers come as integers and TMA descriptors come encoded.
    """
    with _loading:  # `run` alone takes a load that failed, or is under way in another thread, for a finished one
        compiled._init_handles()
    launcher = compiled.run
    if launcher.global_scratch_size or launcher.profile_scratch_size:
        raise RuntimeError(f"{compiled.name} asks for scratch memory, which a direct launch does not supply")
    enter = launcher.launch
    if inspect.isfunction(enter):  # a wrapper that encodes descriptors anew for each launch
        enter = inspect.getclosurevars(enter).nonlocals["launcher"]
    function, meta, overlap = compiled.function, compiled.packed_metadata, launcher.launch_pdl

    if RELEASE < (3, 7):
        head = (function, False, overlap, None, None, meta, None, None, None)
        return lambda stream, leading: enter(grid, 1, 1, stream, *head, *leading, *fixed)

    kinds, types = launcher.arg_annotations, launcher.kernel_signature
    return lambda stream, leading: enter(
        grid, 1, 1, stream, function, False, overlap, meta, None, None, None, None, None, kinds, types, leading + fixed
    )


_compilers = ThreadPoolExecutor(8, "rooftune-compile")
_delegating = False


@functools.cache
def _hashing() -> Future:
    """Triton hashes its own library for the first compilation. That can go on while its driver is being built."""
    return _compilers.submit(triton.runtime.cache.triton_key)


def in_background(kernel: Any, compile_kernel: Callable[[], Any]) -> Callable[[], Any]:
    """Start a compilation, and return what waits for it. Most of its time passes outside the GIL."""
    if _delegating or not threading.main_thread().is_alive():  # this process forks, or may start no more threads
        compiled = compile_kernel()
        return lambda: compiled

    hashed = _hashing()

    def with_launcher() -> Any:
        hashed.result()
        compiled = compile_kernel()
        if RELEASE < (3, 7) and compiled.module is None:  # each signature has its own launcher, built from C
            triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)
        return compiled

    # Both are made on first use. The key depends on which kernels were hashed before, and must not vary by chance.
    _ = kernel.cache_key, triton.runtime.driver.active
    started = _compilers.submit(with_launcher)
    # A failure need not come again: Ctrl-C ends the assembler too.
    return lambda: compile_kernel() if started.exception() else started.result()


def encode_descriptor(compiled: Any, position: int, descriptor: Any) -> tuple:
    """The launcher's arguments for a kernel's `position`-th TMA descriptor."""
    from triton.backends.nvidia.driver import make_tensordesc_arg

    unused = (None,) if RELEASE >= (3, 8) else ()
    return tuple(make_tensordesc_arg(descriptor, compiled.metadata.tensordesc_meta[position], *unused))


@functools.cache
def mend_interpreter() -> None:
    """3.6's interpreter reads loop bounds with int() of a 1-D array, which NumPy 2.4 refuses."""
    if RELEASE != (3, 6):
        return
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_and_mend(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_and_mend


@dataclass(frozen=True)
class Launched:
    """One launch that `record_launches` saw."""

    compiled: Any
    programs: int
    gluon: bool


class Launches(list[Launched]):
    attempted = False
    """Whether any kernel was launched, even one that then failed to compile."""


def beyond_the_interpreter(launches: Launches) -> str:
    """What these kernels use that Triton's interpreter refuses or gets wrong."""
    marks = {
        "bfloat16 arithmetic": r"(arith\.(?!extf|truncf)\w+fp?|math\.\w+|tt\.dot|tt\.atomic_rmw) .*bf16",
        "libdevice": r"tt\.extern_elementwise",
        "inline assembly": r"tt\.elementwise_inline_asm",
    }
    code = "".join(launch.compiled.asm["ttir"] for launch in launches)
    return " and ".join(name for name, mark in marks.items() if re.search(mark, code))


@dataclass(frozen=True)
class Resources:
    """What the machine code of one kernel uses."""

    name: str
    registers: int
    spill_bytes: int
    shared_bytes: int
    warps: int
    instructions: Counter[str]


class _OfflineDriver:
    """The three answers that Triton needs from a driver in order to compile."""

    def __init__(self, gpu: Gpu) -> None:
        self.arch = gpu.capability[0] * 10 + gpu.capability[1]

    def get_current_target(self) -> Any:
        return triton.backends.compiler.GPUTarget("cuda", self.arch, 32)

    def get_current_device(self) -> str:
        return f"sm_{self.arch}"  # keys Triton's per-device cache apart from any real card's

    def get_current_stream(self, device: object = None) -> int:
        return 0


def without_autotuning() -> AbstractContextManager:
    """`triton.autotune` needs a GPU to time on. Inside, it takes its first config."""

    def run_first(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        return tuner.fn.run(*args, **kwargs, **tuner.configs[0].all_kwargs())

    return mock.patch.object(triton.runtime.Autotuner, "run", run_first)


_recording = False


def recording() -> bool:
    """Whether launches must go through Triton's own entry point, to be seen there."""
    return _recording


@contextmanager
def record_launches(compile_for: Gpu | None = None) -> Iterator[Launches]:
    """Collect every Triton launch made inside, in any thread.

    With `compile_for`, CPU arrays take that card's paths, and kernels are compiled for it and not run.
    """
    launches = Launches()
    if not INSTALLED:
        yield launches
        return
    run = triton.JITFunction.run

    def run_and_record(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        launches.attempted = True
        compiled = run(kernel, *args, grid=grid, warmup=warmup or compile_for is not None, **kwargs)
        if not warmup:
            if callable(grid):
                defaults = {parameter.name: parameter.default for parameter in kernel.params if parameter.has_default}
                grid = grid(defaults | dict(zip(kernel.arg_names, args, strict=False)) | kwargs)
            launches.append(Launched(compiled, math.prod(grid), kernel.is_gluon()))
        return compiled

    with ExitStack() as stack:
        stack.callback(clear_cache)
        clear_cache()
        stack.enter_context(mock.patch.dict(globals(), _recording=True))
        stack.enter_context(mock.patch.object(triton.JITFunction, "run", run_and_record))
        if compile_for is not None:
            stack.enter_context(mock.patch.object(triton.runtime.driver, "_active", _OfflineDriver(compile_for)))
            stack.enter_context(pretend(compile_for))
            stack.enter_context(without_autotuning())
        yield launches


@contextmanager
def compile_through(delegate: Callable[[Hashable, Callable[[], Any]], Any]) -> Iterator[None]:
    """Before Triton compiles a kernel, let `delegate(key, compile)` put it in the disk cache by other means."""
    if not INSTALLED:
        yield
        return
    compile_kernel = triton.JITFunction._do_compile

    def delegated(kernel: Any, key: Any, *details: Any) -> Any:
        def fill_disk_cache() -> None:
            compile_kernel(kernel, key, *details)

        delegate((kernel.cache_key, key), fill_disk_cache)
        return compile_kernel(kernel, key, *details)

    with mock.patch.object(triton.JITFunction, "_do_compile", delegated), mock.patch.dict(globals(), _delegating=True):
        yield


def kernel_by_value(value: Any) -> tuple | None:
    """How to pickle a user's Triton or Gluon kernel together with its source. None for anything else."""
    if not type(value).__module__.startswith("triton.") or not inspect.isfunction(getattr(value, "fn", None)):
        return None
    function = value.fn
    if function.__module__.partition(".")[0] in ("triton", "rooftune"):
        return _imported, (function.__module__, function.__name__)
    lines, first = (
        (value.raw_src, value.starting_line_number) if hasattr(value, "raw_src") else inspect.getsourcelines(function)
    )
    text = "".join(lines)
    # The compiler looks up every name in the source, those in annotations too, and a pickled function has fewer.
    body = text[text.index(f"def {function.__name__}") :]
    names = {name: function.__globals__[name] for name in set(re.findall(r"\w+", body)) & function.__globals__.keys()}
    names = {
        name: found
        for name, found in names.items()
        if inspect.ismodule(found)
        or type(found).__module__.startswith("triton.")
        or getattr(found, "__module__", "").startswith("triton.")
    }
    names.pop(function.__name__, None)
    options = {
        name: getattr(value, name)
        for name in ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
        if hasattr(value, name)
    }
    kind = type(value) if isinstance(value, triton.runtime.jit.JITCallable) else triton.jit
    return _rebuilt_kernel, (kind, function, names, text, first, options)


def _imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _rebuilt_kernel(kind: Any, function: Any, names: dict, text: str, first: int, options: dict) -> Any:
    """Triton reads a kernel's source through `inspect`, which reads `linecache`. The line numbers key its cache."""
    file = f"<{function.__name__} {hashlib.sha256(text.encode()).hexdigest()[:8]}>"
    linecache.cache[file] = (len(text), None, ["\n"] * (first - 1) + text.splitlines(keepends=True), file)
    function.__code__ = function.__code__.replace(co_filename=file)
    function.__globals__.update(names)
    return kind(function, **options)


@functools.lru_cache(256)
def resources(compiled: Any) -> Resources:
    """Read a compiled kernel's machine code. Needs no GPU."""
    tool = triton.knobs.nvidia.cuobjdump.path
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        listing = subprocess.run(
            [tool, "-res-usage", "-sass", file.name],
            capture_output=True,
            text=True,
            check=True,
            env={**os.environ, "PATH": os.pathsep.join([os.path.dirname(tool), os.environ.get("PATH", "")])},
        ).stdout
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", listing)[0]
    instructions = Counter(re.findall(r"\*/\s+(?:@!?U?P\d+ )?([A-Z][A-Z0-9]*)", listing))
    meta = compiled.metadata
    return Resources(compiled.name, int(registers), int(stack), meta.shared, meta.num_warps, instructions)
