"""Triton's cache on disk, with a lock for each kernel, so that ranks which start together compile it only once."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock
from triton import knobs
from triton.runtime.cache import FileCacheManager

PATIENCE = 60  # seconds, after which a rank compiles for itself: the lock's holder may have failed, or be stopped


class _LockingCache(FileCacheManager):
    """Triton makes one for each compile, and drops it at the end. That frees the lock."""

    def get_group(self, filename: str) -> dict[str, str] | None:
        if found := super().get_group(filename):
            return found
        self._lock = FileLock(Path(self.cache_dir, "compiling"), thread_local=False)
        with contextlib.suppress(OSError, NotImplementedError):  # a timeout, or a file system without locks
            self._lock.acquire(PATIENCE)
        return super().get_group(filename)


@contextlib.contextmanager
def each_kernel_once() -> Iterator[None]:
    """A cache manager of the user's own stays in charge."""
    chosen = knobs.cache.manager_class
    knobs.cache.manager_class = chosen or _LockingCache
    try:
        yield
    finally:
        knobs.cache.manager_class = chosen
