"""The protocol. Each rank has a buffer that all ranks have mapped: a header, and two mailboxes for each lane.

A *lane* is one program id. A mailbox has a flag and a slot of one token for each sender. In a *round* a lane writes its
slots, raises its flag in every mailbox, waits for the others' flags, and reads what they have written. Lanes share
nothing, so calls may differ in size as long as all ranks make the same calls.

Rounds take the two mailboxes in turn. That is enough: whoever begins round n + 2 has seen every flag of round n + 1,
and a rank raises that flag only after it has read round n. Rounds are counted on the device, so graphs can be replayed.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from ..backend import Pointer, Value, block_for

MOST_RANKS = 16  # a set of ranks is a bit mask in an int32
# Its first int32 is the set of ranks that somebody gave up waiting for. From then on no round waits, and none counts.
HEADER_BYTES = tl.constexpr(128)
FLAG_BYTES = tl.constexpr(128)
PICK_BYTES = tl.constexpr(256)  # a slot has room for a token, and twice this for its experts' ids and weights
L2 = tl.constexpr(".cg")  # slots are read past the L1 cache, which does not see other GPUs' writes
POLLS_A_SECOND = 1_000_000  # roughly


def slot_bytes(token_bytes: int) -> int:
    return token_bytes + -token_bytes % 128 + 2 * PICK_BYTES.value


@triton.constexpr_function
def mailbox_bytes(ranks: int, slot_bytes: int) -> int:
    return FLAG_BYTES.value + ranks * slot_bytes


def buffer_bytes(ranks: int, lanes: int, token_bytes: int) -> int:
    return HEADER_BYTES.value + lanes * 2 * mailbox_bytes(ranks, slot_bytes(token_bytes))


@dataclass(frozen=True, kw_only=True)
class Mailboxes:
    """One rank's view of a group's buffers, which start as zeros."""

    rank: int
    buffer: Tensor  # its own, in bytes
    addresses: Tensor  # [ranks + 1] of all buffers, and of `absent`
    absent: Tensor  # [1] in the host's memory, to be read even while the GPU hangs: the header, once it is not 0
    rounds: Tensor  # [lanes] the last that each has finished
    token_bytes: int
    patience: float  # seconds that a round waits

    @classmethod
    def over(
        cls, buffer: Tensor, addresses: list[int], rank: int, lanes: int, token_bytes: int, patience: float
    ) -> "Mailboxes":
        assert len(addresses) <= MOST_RANKS and len(buffer) >= buffer_bytes(len(addresses), lanes, token_bytes)
        absent = torch.zeros(1, dtype=torch.int32, pin_memory=buffer.is_cuda)
        return cls(
            rank=rank,
            buffer=buffer,
            addresses=torch.tensor([*addresses, absent.data_ptr()], device=buffer.device),
            absent=absent,
            rounds=torch.zeros(lanes, dtype=torch.int32, device=buffer.device),
            token_bytes=token_bytes,
            patience=patience,
        )

    @property
    def ranks(self) -> int:
        return len(self.addresses) - 1

    def grid(self, tokens: int) -> tuple[int]:
        return (min(tokens, len(self.rounds)),)

    def arguments(self, x: Tensor) -> dict[str, Any]:
        """What every kernel takes, to move the rows of x."""
        assert x.is_contiguous() and x.shape[1] * x.element_size() <= slot_bytes(self.token_bytes)
        block = block_for(x.shape[1])
        return {
            "addresses": self.addresses,
            "rounds": self.rounds,
            "rank": self.rank,
            "patience": min(int(self.patience * POLLS_A_SECOND), 2**31 - 1),
            "RANKS": self.ranks,
            "SLOT": slot_bytes(self.token_bytes),
            "WIDTH": x.shape[1],
            "BLOCK": block,
            "num_warps": min(16, max(1, block // 256)),
        }


@triton.jit
def next_round(last: Value) -> Value:
    return (last + 1) & 0x3FFFFFFF


@triton.jit
def _mailbox(turn: Value, RANKS: constexpr, SLOT: constexpr) -> Value:
    return HEADER_BYTES + (tl.program_id(0) * 2 + turn % 2) * mailbox_bytes(RANKS, SLOT)


@triton.jit
def round_offset(turn: Value, dtype: constexpr, RANKS: constexpr, SLOT: constexpr) -> Value:
    """In elements, from a slot of round 0 to the same slot of this round."""
    return turn % 2 * (mailbox_bytes(RANKS, SLOT) * 8 // dtype.primitive_bitwidth)


@triton.jit
def slot(
    addresses: Pointer, owner: Value, sender: Value, turn: Value, dtype: constexpr, RANKS: constexpr, SLOT: constexpr
) -> Pointer:
    """Where `sender` writes to `owner` in this round."""
    buffer = tl.multiple_of(tl.load(addresses + owner).to(tl.pointer_type(tl.int8)), 16)
    first = (buffer + (_mailbox(0, RANKS, SLOT) + FLAG_BYTES + sender * SLOT)).to(tl.pointer_type(dtype))
    return first + round_offset(turn, dtype, RANKS, SLOT)


@triton.jit
def only_if(mask: Value, ranks: Value, rank: Value) -> Value:
    """`mask`, if the set has that rank."""
    return mask.to(tl.int32) & (ranks >> rank) != 0


@triton.jit
def _late(flags: Value, peers: Value, turn: Value, RANKS: constexpr) -> Value:
    """The set of ranks that have not come; negative if somebody has given up."""
    is_late = (flags >> 1 != turn).to(tl.int32)
    return tl.sum(tl.where(peers < RANKS, is_late << peers, tl.where((peers == RANKS) & (flags != 0), -(1 << 20), 0)))


@triton.jit
def load_buffers(addresses: Pointer, rank: Value, RANKS: constexpr) -> tl.tuple:
    """For `meet`: (each rank's buffer, this rank's, where the address of `absent` lies). They never change."""
    peers = tl.arange(0, 2 * triton.next_power_of_2(RANKS))
    theirs = tl.load(addresses + peers, peers < RANKS, 0).to(tl.pointer_type(tl.int32))
    return theirs, tl.load(addresses + rank).to(tl.pointer_type(tl.int32)), addresses + RANKS


@triton.jit
def meet(
    buffers: tl.tuple, rank: Value, turn: Value, filled: Value, patience: Value, RANKS: constexpr, SLOT: constexpr
) -> Value:
    """Say for which ranks this one has `filled` a slot, and wait. Returns those that have filled one for it.

    A flag is twice its round, plus 1 for a filled slot. Only atomics are read here: all of a program's threads get the
    same value from one, and so leave the loop together.
    """
    theirs, own, absent_address = buffers
    peers = tl.arange(0, theirs.shape[0])  # the one after the ranks reads the header
    is_rank = peers < RANKS
    first_flag = _mailbox(turn, RANKS, SLOT) // 4
    mine = own + tl.where(is_rank, first_flag + peers, 0)
    tl.debug_barrier()  # so the release covers all threads' writes, and their reads of the last round
    tl.atomic_xchg(theirs + first_flag + rank, 2 * turn + ((filled >> peers) & 1), is_rank, sem="release", scope="sys")
    flags = tl.zeros_like(peers)
    late = 1
    polls = 0
    while (late > 0) & (polls < patience):
        flags = tl.atomic_add(mine, 0, peers <= RANKS, sem="acquire", scope="sys")
        late = _late(flags, peers, turn, RANKS)
        polls += 1
    if late != 0:
        absent = tl.where(late > 0, late, tl.sum(tl.where(peers == RANKS, flags, 0)))
        tl.atomic_or(theirs, absent, is_rank, scope="sys")
        tl.store(tl.load(absent_address).to(tl.pointer_type(tl.int32)), absent)
    tl.debug_barrier()
    return tl.sum(tl.where(is_rank, (flags & 1) << peers, 0)) & tl.where(late == 0, -1, 0)


@triton.jit
def live_tokens(live: Pointer, rank: Value, tokens: Value, TP: constexpr) -> Value:
    """Of a rank's `tokens`, those before the padding. `live` counts a replica's, which its TP ranks share in order."""
    return tl.minimum(tl.maximum(tl.load(live + rank // TP) - rank % TP * tokens, 0), tokens)
