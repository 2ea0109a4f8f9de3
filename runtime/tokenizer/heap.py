"""How much memory llguidance's objects take, which it does not say: as glibc and the kernel count it."""

import ctypes
import mmap
import os

from llguidance import LLMatcher

_FIELDS = ("arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost")


class _Info(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int) for name in _FIELDS)


_mallinfo = ctypes.PyDLL(None).mallinfo  # keeps the GIL, so that fewer threads allocate meanwhile
_mallinfo.restype = _Info
_STATM = os.open("/proc/self/statm", os.O_RDONLY)  # kept open: it is read around every batch of masks


def resident_bytes() -> int:
    """Always quick, whereas a mark walks the heap's free lists. It does not see freed memory being reused."""
    return int(os.pread(_STATM, 128, 0).split()[1]) * mmap.PAGESIZE


def heap_mark() -> int:
    info = _mallinfo()
    return int(info.uordblks + info.hblkhd)


def growth(earlier: int, later: int) -> int:
    """Between two marks, which wrap around."""
    return ctypes.c_int(later - earlier).value


def own_bytes(matcher: LLMatcher) -> int:
    """What it does not share with its copies, as it does the lexer.

    Another thread's allocations raise only one of the two readings.
    """
    before = heap_mark()
    copy = matcher.deep_copy()
    with_copy = heap_mark()
    del copy
    return max(0, min(growth(before, with_copy), growth(heap_mark(), with_copy)))
