"""From a client's frame to its request, at a cost that is known before it is paid."""

import re
from typing import NoReturn, TypeVar

import msgspec

from latentserve.errors import HALF_A_PAIR, RequestError
from latentserve.protocol import MAX_FRAME_BYTES, VERSION, Refused, Request

T = TypeVar("T")

SMALL_BYTES = 8192  # a few milliseconds of any work; more is done beside the loop
FLAT_BYTES = 1 << 20  # as much, of token ids
UNCOUNTED_BYTES = 128 << 10
# Decoding holds the GIL, and makes an object of 32 to 200 bytes from each value, which may take one in the frame.
MAX_VALUES = 1 << 21
MAX_CONTAINERS = 1 << 17

_UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError, OverflowError)
_decode_request = msgspec.msgpack.Decoder(Request).decode

# MessagePack, by a value's first byte: the size of those that have one, and of the others the bytes of their length.
_SIZES = {0xCA: 5, 0xCB: 9, 0xCC: 2, 0xCD: 3, 0xCE: 5, 0xCF: 9, 0xD0: 2, 0xD1: 3, 0xD2: 5, 0xD3: 9}
_SIZES |= {0xD4 + power: 2 + 2**power for power in range(5)} | {0xA0 + length: 1 + length for length in range(32)}
_STRINGS = {0xC4: 1, 0xC5: 2, 0xC6: 4, 0xC7: 1, 0xC8: 2, 0xC9: 4, 0xD9: 1, 0xDA: 2, 0xDB: 4}
_EXTENSIONS = (0xC7, 0xC8, 0xC9)  # strings with a byte for their type
_TOKEN_IDS = re.compile(rb"(?s)(?:[\x00-\x7f]|\xcc.|\xcd..|\xce....){1,4096}+")  # a run of them is one step
_CONTAINERS = {0xDC: 2, 0xDD: 4, 0xDE: 2, 0xDF: 4} | dict.fromkeys(range(0x80, 0xA0), 0)


class _Envelope(msgspec.Struct):
    """What a request has in every version of the protocol."""

    id: int = -1
    version: int = 1


class _Samples(msgspec.Struct):
    n: int = 1


class FrameHead(_Envelope):
    """What can be read of a large frame without making objects of its bulk."""

    type: str = ""
    caller: str = ""
    stream: bool = False
    params: _Samples = msgspec.field(default_factory=_Samples)
    prompt: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    is_flat: bool = False  # its bulk is a prompt of ids, whose length is within the limit on values


def read_request(frame: bytes) -> Request | FrameHead | Refused:
    """The request, or the reply to a frame that holds none. A `FrameHead` leaves the rest to `read_whole`."""
    try:
        if len(frame) > MAX_FRAME_BYTES:
            reason = f"it is larger than the {MAX_FRAME_BYTES >> 20} MiB that it may have"
            raise RequestError(reason, "too_large", field="frame")
        request = _decode_request(frame) if len(frame) <= SMALL_BYTES else _read_head(frame)
        return request if request.version == VERSION else Refused.of(request.id, _other_version(request.version))
    except RequestError as error:
        refusal = error
    except _UNREADABLE as error:
        refusal = _unreadable(error)
    try:
        envelope = msgspec.msgpack.decode(frame, type=_Envelope)
    except _UNREADABLE:
        return Refused.of(-1, refusal)
    return Refused.of(envelope.id, refusal if envelope.version == VERSION else _other_version(envelope.version))


def _read_head(frame: bytes) -> Request | FrameHead:
    head = msgspec.msgpack.decode(frame, type=FrameHead)
    start = bytes(memoryview(head.prompt)[:5])  # an array's kind and length
    is_few = start[:1] == b"\xdc" or (start[:1] == b"\xdd" and int.from_bytes(start[1:]) + SMALL_BYTES <= MAX_VALUES)
    head.is_flat = is_few and len(frame) <= len(head.prompt) + SMALL_BYTES
    if head.type in ("Generate", "Consult") and not (head.is_flat and len(frame) <= FLAT_BYTES):
        head.prompt = msgspec.Raw()
        return head
    if len(frame) > FLAT_BYTES:
        raise RequestError(f"only a Generate may be larger than {FLAT_BYTES >> 20} MiB", "too_large", field="frame")
    return _decode_request(frame)


def read_whole(frame: bytes, kind: type[T], is_flat: bool = False) -> T:
    """For a thread. The frame has passed `read_request`, so it is well formed."""
    if len(frame) > UNCOUNTED_BYTES and not is_flat:  # a flat one fails at its first value that is no id
        _count_values(frame)
    try:
        return msgspec.msgpack.decode(frame, type=kind)
    except _UNREADABLE as error:
        raise _unreadable(error) from None


def _count_values(frame: bytes) -> None:
    """An array states its length first, so a long one is refused before its items are met."""
    values = containers = at = 0
    while at < len(frame):
        first = frame[at]
        if first in _CONTAINERS:
            width = _CONTAINERS[first]
            length = int.from_bytes(frame[at + 1 : at + 1 + width]) if width else first & 15
            values += length * (2 if first < 0x90 or first > 0xDD else 1)
            containers += 1
            if values > MAX_VALUES or containers > MAX_CONTAINERS:
                reason = f"it may hold {MAX_VALUES} values, and {MAX_CONTAINERS} arrays and maps"
                raise RequestError(reason, "too_large", field="frame")
            at += 1 + width
        elif first in _STRINGS:
            width = _STRINGS[first]
            at += 1 + width + (first in _EXTENSIONS) + int.from_bytes(frame[at + 1 : at + 1 + width])
        else:
            at = ids.end() if (ids := _TOKEN_IDS.match(frame, at)) else at + _SIZES.get(first, 1)


class _FoundId(Exception):
    pass


class _Id:
    pass


class _UpToId(msgspec.Struct):
    id: _Id


def _stop_at_id(_: type, value: object) -> NoReturn:
    raise _FoundId(value)


def peek_id(frame: bytes) -> int:
    """The id, at a small cost whatever the frame's size. -1 if it comes after the frame's bulk."""
    try:
        msgspec.msgpack.decode(frame[:FLAT_BYTES], type=_UpToId, dec_hook=_stop_at_id)
    except _FoundId as found:
        return found.args[0] if type(found.args[0]) is int else -1
    except (*_UNREADABLE, TypeError):
        pass
    return -1


def _other_version(version: int) -> RequestError:
    return RequestError(
        f"the client speaks protocol {version} and this server {VERSION}; update the older", field="version"
    )


def _unreadable(error: Exception) -> RequestError:
    """msgspec's complaint, led by the field's name as every other refusal is."""
    if isinstance(error, RecursionError):
        return RequestError("it is nested too deeply", field="frame")
    if isinstance(error, UnicodeError) or str(error).startswith("Invalid UTF-8"):
        return RequestError(f"a text in it is not UTF-8, or {HALF_A_PAIR}", field="frame")
    named = re.search(r"unknown field `(.{1,80}?)`|`\$\.(?:params\.)?(\w+)", str(error)[:500] + str(error)[-500:])
    if not named:
        return RequestError(f"malformed request: {str(error)[:500]}")
    return RequestError(str(error)[:500], field=named[1] or named[2])
