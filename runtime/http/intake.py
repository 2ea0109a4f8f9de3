"""Requests' bodies, and the work that grows with them: bounded, and kept from holding up other callers."""

import asyncio
import bisect
import codecs
import itertools
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import msgspec
from starlette.requests import Request

from latentserve.errors import RequestError
from latentserve.runtime.tokenizer.quota import Quota

from .errors import ApiError
from .exchange import HttpExchange

T = TypeVar("T")

MAX_BODY_BYTES = 32 << 20
MAX_HELD_BYTES = 512 << 20  # by an address
# The decoder holds the GIL, for a time that follows these counts and not the bytes.
MAX_VALUES = 1 << 19
MAX_IDS = 1 << 22  # the values of a body that may be token ids
MAX_OBJECTS = 1 << 18  # objects, arrays and strings, keys too
MAX_DEPTH = 128  # what reads a schema or a template's argument recurses
SCAN_BYTES = 128 << 10

INLINE_BYTES = 2048  # up to here, tokenising costs about as much as handing it to a thread
SIZE_CLASSES = (32 << 10, 1 << 20)  # each has its own threads, so short work never queues behind long
THREADS = (4, 4, 2)  # an address gets half of them. Tokenising takes up to 200 bytes for a character

_DEPTH_STEP = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_NO_BRACKETS = bytes(set(range(256)) - _DEPTH_STEP.keys())


def check_shape(content: bytes, max_values: int = MAX_VALUES) -> None:
    """Refuses JSON that is too costly to decode. It counts in slices, between which other threads run."""
    values = objects = quotes = depth = 0
    escape = b""
    for start in range(0, len(content), SCAN_BYTES):
        piece = (escape + content[start : start + SCAN_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.split(b'"')
        unquoted = b"".join(parts[quotes % 2 :: 2])
        brackets = unquoted.translate(None, _NO_BRACKETS)
        quotes += len(parts) - 1
        objects += len(brackets)  # two for each, as with the quotes
        values += unquoted.count(b",")
        depths = list(itertools.accumulate(map(_DEPTH_STEP.__getitem__, brackets), initial=depth))
        depth = depths[-1]
        if max(depths) > MAX_DEPTH:
            raise RequestError(f"the body's JSON is nested more than {MAX_DEPTH} deep")
        if values >= max_values or (objects + quotes) // 2 > MAX_OBJECTS:
            reason = f"the body may hold {max_values} JSON values, and {MAX_OBJECTS} strings, arrays and objects"
            raise RequestError(reason, "too_large")


def decoded(content: bytes, takes_ids: bool) -> dict[str, Any]:
    check_shape(content, MAX_IDS if takes_ids else MAX_VALUES)
    try:
        return msgspec.json.decode(content.removeprefix(codecs.BOM_UTF8), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError) as error:
        reason = str(error)
    # The decoder looks for the other half, and so calls a body that ends soon after the first "truncated".
    if "surrogate" in reason or ("truncated" in reason and re.search(rb'\\u[dD][89abAB]..(?!\\u).*"', content[-12:])):
        reason = "a string holds half of a UTF-16 surrogate pair, as when text is cut within an emoji"
    raise RequestError(f"the body is not a JSON object in UTF-8: {reason}")


class Intake:
    def __init__(self) -> None:
        self._held = Quota(MAX_HELD_BYTES, "bytes of open requests")
        self._pools = [ThreadPoolExecutor(threads) for threads in THREADS]
        self._shares: WeakValueDictionary[tuple[str, int], asyncio.Semaphore] = WeakValueDictionary()

    async def read(self, request: Request, exchange: HttpExchange) -> bytes:
        """The body. It is charged until `release`, since what is made of it lives as long."""
        if exchange.headers.get("content-encoding", "identity").lower() != "identity":
            raise ApiError(415, "a compressed body is not supported")
        pieces = []
        async for piece in request.stream():
            if exchange.body_bytes + len(piece) > MAX_BODY_BYTES:
                raise RequestError(f"the body is larger than {MAX_BODY_BYTES >> 20} MiB", "too_large")
            self._held.take(exchange.address.encode(), len(piece))
            exchange.body_bytes += len(piece)
            pieces.append(piece)
        return b"".join(pieces)

    def release(self, exchange: HttpExchange) -> None:
        self._held.add(exchange.address.encode(), -exchange.body_bytes)

    async def off_loop(self, exchange: HttpExchange, size: int, work: Callable[[], T]) -> T:
        """Run `work`, whose cost grows with `size`, so that other requests' streams go on meanwhile."""
        if size <= INLINE_BYTES:
            return work()
        size_class = bisect.bisect(SIZE_CLASSES, size)
        share = asyncio.Semaphore(THREADS[size_class] // 2)
        async with self._shares.setdefault((exchange.address, size_class), share):
            return await asyncio.get_running_loop().run_in_executor(self._pools[size_class], work)
