"""How kernels are chosen, launched and compiled.

Every operation is a Triton function and a torch twin with the same arguments. The twin is the CPU
path and the test oracle. With `batch_invariant`, an operation adds up each token's terms in an order that no
other token changes.
"""

import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeAlias, TypeVar

import torch
import triton
import triton.language as tl
from triton.language import constexpr
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .compile_cache import each_kernel_once

Pointer: TypeAlias = tl.tensor
Value: TypeAlias = tl.tensor

NEWEST_GLUON = (3, 9)
SKINNY_DENSE_TOKENS = 64

P = ParamSpec("P")
R = TypeVar("R")

_compile_only: ContextVar[list[Any] | None] = ContextVar("compile_only", default=None)


def by_device(on_gpu: Callable[P, R], twin: Callable[P, R]) -> Callable[P, R]:
    """The operation that runs `on_gpu` or `twin`, by the device of its first argument."""

    def operation(*args: P.args, **kwargs: P.kwargs) -> R:
        first: Any = args[0]
        return (on_gpu if first.is_cuda else twin)(*args, **kwargs)

    return operation


@functools.cache
def _has_nvtx() -> bool:
    return torch.cuda.is_available() and not torch.version.hip


def nvtx_range(name: str) -> AbstractContextManager[object]:
    """A named range in a profiler's timeline. Without CUDA it does nothing."""
    return torch.cuda.nvtx.range("{}", name) if _has_nvtx() else nullcontext()


@functools.cache
def is_hopper() -> bool:
    """Hopper or later: PDL, TMA, 227 KB of shared memory."""
    return torch.cuda.is_available() and not torch.version.hip and torch.cuda.get_device_capability()[0] >= 9


def triton_version() -> tuple[int, ...]:
    return tuple(map(int, triton.__version__.split(".")[:2]))


@functools.cache
def runs_gluon() -> bool:
    """Whether to use the kernels in `hopper/`. Gluon's interface still changes, so a later Triton does without."""
    return is_hopper() and torch.cuda.get_device_capability()[0] == 9 and triton_version() <= NEWEST_GLUON


def is_skinny(tokens: int) -> bool:
    """Whether a dense GEMM of so many tokens may be one for `hopper/skinny.py`."""
    return tokens <= SKINNY_DENSE_TOKENS and runs_gluon()


@functools.cache
def has_e4m3() -> bool:
    """Whether kernels may use the e4m3 type of checkpoints."""
    return torch.cuda.is_available() and not torch.version.hip and torch.cuda.get_device_capability() >= (8, 9)


@functools.cache
def multiprocessors() -> int:
    return torch.cuda.get_device_properties().multi_processor_count if torch.cuda.is_available() else 8


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def block_for(size: int, least: int = 16) -> int:
    """The power of two that covers `size`. `tl.dot` takes no side under 16."""
    return max(least, 1 << (size - 1).bit_length())


def triton_dtype(dtype: torch.dtype) -> tl.dtype:
    """For the types that both name alike, which FP8's are not."""
    return getattr(tl, str(dtype).removeprefix("torch."))


@triton.jit
def await_inputs(PDL: constexpr) -> None:
    """Programmatic dependent launch (PDL): wait for the previous kernel's results, then let the next one start.

    Every program of every kernel calls this before it stores anything or returns. Ahead of the call
    it may load only weights and the step's metadata, which no neighbouring kernel writes. The one exception is
    the down GEMM of `hopper/experts.py`, which asks the first GEMM's counters, and calls this before it returns.
    """
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def start_next(PDL: constexpr) -> None:
    """Ahead of `await_inputs`: the next kernel may load its weights beside the previous one as well.

    So the previous one must write nothing that the next one reads ahead of its wait: routing, or the step's metadata.
    """
    if PDL:
        gdc_launch_dependents()


@triton.jit
def prefetch(cells: Pointer, PDL: constexpr) -> None:
    """Into L2, which is coherent: so ahead of `await_inputs` it may be anything. One cell in 64 bytes is enough."""
    if PDL:
        tl.inline_asm_elementwise(
            "{ prefetch.global.L2 [$1]; mov.u32 $0, 0; }", "=r,l", [cells.to(tl.int64)], tl.int32, False, 1
        )


def loads_first() -> dict[str, int]:
    """Options for `launch`. Told how many registers it has, ptxas starts the loads of all terms before it adds any."""
    return {"maxnreg": 128} if is_hopper() else {}


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    constants["enable_fp_fusion"] = True  # Triton 3.10 turns FMA contraction off by default
    constants["PDL"] = is_hopper()
    if constants["PDL"]:
        constants["launch_pdl"] = True
    wanted = _compile_only.get()
    compiled = kernel.run(*args, grid=grid, warmup=wanted is not None, **constants)
    if wanted is not None:
        wanted.append(compiled)


@contextmanager
def compiling() -> Iterator[None]:
    """Inside, kernels are compiled on all cores and not run, so their outputs hold garbage."""
    wanted: list[Any] = []
    token = _compile_only.set(wanted)
    try:
        with each_kernel_once(), ThreadPoolExecutor(min(16, len(os.sched_getaffinity(0)))) as pool:
            with triton.AsyncCompileMode(pool):
                yield
            kernels = {kernel.result() if hasattr(kernel, "result") else kernel for kernel in wanted}
            # A kernel's first launch would otherwise build its C launcher, one after another.
            build_launcher = triton.runtime.driver.active.launcher_cls
            list(pool.map(lambda kernel: build_launcher(kernel.src, kernel.metadata), kernels))
    finally:
        _compile_only.reset(token)


def zero_while_compiling(*outputs: torch.Tensor) -> None:
    """For a kernel's outputs that torch may take as indices, where garbage is a device-side assert."""
    if _compile_only.get() is not None:
        for output in outputs:
            output.zero_()
