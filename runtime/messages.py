"""Messages between the processes of one engine. They are private, and change freely."""

import struct
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import zmq

from latentserve.errors import ErrorCode
from latentserve.params import SamplingParams
from latentserve.protocol import Done, FinishReason, Load, PromptEmbeds, TopLogprobs, WeightStatus, WorkerCommand

from .settings import StateSlots

_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)  # arithmetic on enums takes a microsecond
EMBEDDED = -1  # the id of a token that is given as its embedding; no rank's table has it
ANY_POSITION = 2**31 - 1
MOST_REUSED_BYTES = 1 << 20


class _Message(msgspec.Struct, tag=True, array_like=True, gc=False):
    pass


def lossless_socket(context: Any, kind: int) -> Any:
    """A socket whose sends never block or drop."""
    socket = context.socket(kind)
    socket.setsockopt(zmq.SNDHWM, 0)
    socket.setsockopt(zmq.RCVHWM, 0)
    return socket


def reusing_encoder() -> Callable[[object], bytearray]:
    """Each frame overwrites the last. A new buffer for a large step's updates would take page faults every time."""
    encoder = msgspec.msgpack.Encoder()
    frame = bytearray()

    def encode(message: object) -> bytearray:
        nonlocal frame
        encoder.encode_into(message, frame)
        encoded = frame
        if len(frame) > MOST_REUSED_BYTES:  # or the process would keep its largest frame's memory
            frame = bytearray()
        return encoded

    return encode


def readable(socket: Any) -> bool:
    return bool(socket.get(_EVENTS) & _POLLIN)


def mask_words(vocab_size: int) -> int:
    """A mask has a bit for each token that a grammar allows next, lowest first, in this many int32."""
    return -(-vocab_size // 32)


# Tokenizer to scheduler.


def packed_ids(ids: Sequence[int]) -> bytes:
    """As int32, so that no later process makes an object of each."""
    return struct.pack(f"{len(ids)}i", *ids)


class EmbeddedPrompt(_Message):
    embeds: PromptEmbeds
    digests: list[bytes]  # of each page's rows


class Submit(_Message):
    """A prompt's `params.n` samples. `params` is checked; its max_tokens is set, and its stop tokens have the EOS."""

    id: int  # of the first sample; the others count on from it
    prompt: bytes  # `packed_ids`
    params: SamplingParams
    client: bytes = b""  # clients get equal shares of the rows
    mask: bytes | None = None  # for the first token, if it has a grammar; each further token waits for an `Allow`
    mask_is_last: bool = False  # it holds for all tokens, and no `Allow` comes
    embedded: EmbeddedPrompt | None = None  # all of `prompt` is then EMBEDDED


class Allow(_Message):
    """The mask for a sample's next token, in answer to the `Progress` that brought its last."""

    id: int
    mask: bytes
    last: bool = False  # it holds for all further tokens


class Cancel(_Message):
    id: int


class AskLoad(_Message):
    pass


class Command(_Message):
    """The scheduler passes it on to every worker, between two plans."""

    id: int
    action: WorkerCommand
    client: bytes = b""  # an open update belongs to one


# Scheduler to tokenizer, in lists.


class Progress(_Message):
    id: int
    token_bytes: bytes  # int32; -1 may pad it after the first. So the scheduler does no work for each token
    logprobs: Sequence[float]  # of `tokens`, if the request asks for them
    cached_tokens: int
    finish_reason: FinishReason | None = None
    top_logprobs: list[TopLogprobs] | None = None
    prompt_logprobs: list[float] | None = None
    prompt_top_logprobs: list[TopLogprobs] | None = None
    failure: str | None = None  # for the client; the sample has then finished with "abort"
    queue_seconds: float = 0.0  # in a sample's first: from its arrival to its first admission
    routed_experts: bytes = b""  # of the token before each of `tokens`; in a sample's first, from the prompt's start

    @property
    def tokens(self) -> Sequence[int]:
        tokens = array("i", self.token_bytes)
        return tokens[: tokens.index(-1)] if -1 in tokens else tokens


class LoadReport(_Message):
    replicas: list[Load]
    steps: int
    restarts: int
    stalled_seconds: float
    paused: bool = False
    asleep: bool = False


class WeightState(msgspec.Struct, array_like=True):
    version: str
    status: WeightStatus = "ready"  # steps run only then
    problem: str = ""  # why requests are refused


class Outcome(_Message):
    """One worker's answer to a command."""

    id: int
    rank: int
    refusal: str | None = None
    done: Done | None = None
    asleep: bool = False  # afterwards
    code: ErrorCode = "invalid"  # of the refusal
    weights: WeightState | None = None  # afterwards; None if there are no workers


# Scheduler to workers.


class _Form(msgspec.Struct, tag=True, array_like=True, frozen=True, gc=False):
    pass


class DecodeGraph(_Form, frozen=True):
    """A step that only decodes, replayed as a CUDA graph from token layout to drafts, with one cut for masks."""

    rows: int  # the graph's batch size
    queries: int = 1


class PrefillGraph(_Form, frozen=True):
    """Any other short step. Its forward pass is a CUDA graph in pieces: prefix passes and packed MLPs cut it."""

    tokens: int
    paged_tokens: int  # the leading tokens that may attend over the paged cache


class Eager(_Form, frozen=True):
    """A step that is launched kernel by kernel."""

    exact_dispatch: bool = True  # of all-to-all. Warm-up asks for the padded one, which takes more memory


StepForm = DecodeGraph | PrefillGraph | Eager


class Header(_Message, kw_only=True):
    """The same on every rank. The size and order of each collective follow from it alone."""

    step: int
    form: StepForm
    num_tokens: int  # of each replica, padding included
    live: list[int]  # each replica's tokens without padding
    packed: bool  # the MLPs take the live tokens alone
    num_logits: int  # rows of logits to sample from, and
    num_scored: int  # to score prompts with: the most of any replica
    queries: int  # of a decode row: its drafts and one. A step with 1 also draws no drafts
    drafting: list[int]  # each replica's rows that sample, and so get new drafts; empty without an MTP layer


class Admission(_Message):
    row: int
    params: SamplingParams
    seed: int
    prompt_length: int
    history: list[int]  # the prompt and what it has generated, if a penalty needs them
    masked: bool = False  # it samples under its row's latest mask


class Chunk(_Message):
    """A *fork* has no tokens: it samples after another chunk of its step, which ends the same prompt."""

    row: int
    start: int
    tokens: list[int]
    sample: bool  # after its last token
    targets: list[int]  # the next token for each of its first len(targets) tokens, to be scored
    next_token: int = 0  # after its last, where the prompt goes on; the draft layer reads one token ahead
    embeds: PromptEmbeds | None = None  # of its first tokens, as far as they are EMBEDDED
    fork_of: int | None = None  # that chunk's index


class Work(_Message):
    """One replica's part of a step, as a change to what its ranks hold."""

    admissions: list[Admission] = []
    block_table_changes: list[int] = []  # flat triples: row, index, page
    decode_rows: bytes = b""  # int32
    chunks: list[Chunk] = []
    top_logprobs: int = 0
    masks: dict[int, bytes] = {}  # by row
    page_copies: dict[int, int] = {}  # after the forward pass; a fork's last page, from that of the chunk it follows
    # Per-request state, by the target's slot. A row's slot has the row's number.
    state_restores: dict[int, int] = {}  # before the step
    state_saves: dict[int, tuple[int, int]] = {}  # after it: (source, the furthest that its state may be settled)
    masks_follow: bool = False  # sampling waits for a `Masks`, which comes before the next plan

    @property
    def num_decodes(self) -> int:
        return len(self.decode_rows) // 4


class Plan(_Message):
    header: Header
    work: Work


class Masks(_Message):
    """Those that were not ready when the last plan was made."""

    masks: dict[int, bytes]  # by row
    skipped: list[int]  # indices of decode rows that draw nothing in this step, and stay where they are


# Workers to scheduler.


class Hello(_Message):
    """A warm worker's first message."""

    rank: int
    pages: int
    states: StateSlots | None = None  # if the model has per-request state


class Scores(_Message):
    """Row-major arrays with one row for each sample, or each scored token."""

    logprobs: bytes = b""  # fp32
    top_ids: bytes = b""  # int32 [rows, work.top_logprobs]
    top_logprobs: bytes = b""


class Result(_Message):
    """From each replica's first rank. Samples are `queries` for each decode row, and then the chunks'."""

    step: int
    replica: int
    tokens: bytes  # int32; -1 where a draft before it was rejected
    sampled: Scores
    scored: Scores
    # For routing replay, of every live token.
    slots: bytes = b""  # int32
    routed_experts: bytes = b""  # each token's are padded to four bytes
