"""From router logits to each local expert's list of tokens, in one kernel.

A token has `top_k` routed *picks* and then one for each shared expert. Pick p of token t is number t * picks + p.
The router chooses *logical* experts. Each is one *physical* expert, or several if EPLB has made redundant copies.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from .activation import softplus
from .backend import Pointer, Value, await_inputs, block_for, by_device, ceil_div, launch

IDENTITY = tl.constexpr(-2)  # a pick whose expert passes the token through, and that this rank adds
SCORINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: F.softplus(logits).sqrt(),
}


@dataclass(frozen=True)
class RoutingRule:
    top_k: int
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    groups: int = 1
    top_groups: int = 1
    group_by_best_two: bool = False  # rank groups by the sum of their best two, otherwise by their best
    normalize: bool = False
    scale: float = 1.0
    identity_experts: int = 0  # the last of the router's choices


@dataclass(frozen=True, eq=False)
class LocalExperts:
    """This rank holds the `routed` physical experts, and after them a copy of every shared expert.

    Of the `ep` copies of a shared expert, this one takes every token t with t % ep == ep_rank.
    """

    routed: range
    shared: int = 0
    ep_rank: int = 0
    ep: int = 1
    adds_identity: bool = True  # true on exactly one rank
    table: Tensor | None = None  # in CSR form, from `logical_to_physical`; None: the same
    copy_offset: int = 0  # token t takes an expert's copy number (copy_offset + t) % copies

    def __len__(self) -> int:
        return len(self.routed) + self.shared


class Hashed(NamedTuple):
    """Hash routing: a token's id names its experts, and the logits only weigh them.

    An expert that is named twice counts twice. Any other then fills the spare pick, with no weight.
    """

    ids: Tensor  # [tokens]
    experts: Tensor  # [vocab, top_k]


class Assignment(NamedTuple):
    topk_ids: Tensor  # [tokens, picks] the local expert, IDENTITY, or -1 for another rank's and for padding
    topk_weights: Tensor  # [tokens, picks] fp32
    counts: Tensor  # [local experts]
    members: Tensor  # [local experts, tokens] pick numbers, in any order; the first counts[e] are set


def route_torch(
    logits: Tensor,
    bias: Tensor | None,
    rule: RoutingRule,
    local: LocalExperts,
    live: Tensor,
    counts: Tensor,
    load: Tensor | None = None,
    record: Tensor | None = None,
    hashed: Hashed | None = None,
) -> Assignment:
    """logits [tokens, experts] in fp32.

    `counts` [local experts] is this call's own scratch, the lists' write cursors, and must come in as zeros.
    `load` [local experts] in int64 is a running statistic: each expert's number of tokens is added to it.
    `record` [tokens or more, top_k] gets the logical experts, best first.
    The tokens are len(live) equal blocks; of block i the first live[i] are real and the rest padding.
    """
    tokens = len(logits)
    scores = SCORINGS[rule.scoring](logits)
    choice = (scores if bias is None else scores + bias).nan_to_num(-1e30)
    if hashed:
        experts = torch.arange(logits.shape[1], device=logits.device)
        named = (hashed.experts[hashed.ids, :, None] == experts).sum(1)
        scores = scores * named
        choice = named * len(experts) - experts
    if rule.top_groups < rule.groups:
        grouped = choice.unflatten(1, (rule.groups, -1))
        merit = grouped.topk(2 if rule.group_by_best_two else 1).values.sum(-1)
        dropped = torch.ones_like(merit, dtype=torch.bool).scatter(1, merit.topk(rule.top_groups).indices, False)
        choice = grouped.masked_fill(dropped[..., None], -math.inf).flatten(1)
    chosen = choice.topk(rule.top_k).indices
    if record is not None:
        record[:tokens] = chosen
    topk_weights = scores.gather(1, chosen)
    if rule.normalize:
        topk_weights = topk_weights / (topk_weights.sum(-1, keepdim=True) + 1e-20)
    topk_weights = torch.cat([topk_weights * rule.scale, topk_weights.new_ones(tokens, local.shared)], dim=1)

    token = torch.arange(tokens, device=logits.device)[:, None]
    physical = chosen
    is_identity = chosen >= logits.shape[1] - rule.identity_experts
    if (table := local.table) is not None:
        first = table[chosen * ~is_identity]
        end = table[chosen * ~is_identity + 1]
        physical = table[first + (local.copy_offset + token) % (end - first)]
    routed = torch.where(is_identity, IDENTITY.value if local.adds_identity else -1, _held(physical, local.routed))
    shared = torch.arange(len(local.routed), len(local), device=logits.device)
    topk_ids = torch.cat([routed, torch.where(token % local.ep == local.ep_rank, shared, -1)], dim=1)
    block = tokens // len(live)
    return _listed(torch.where(token % block < live[token // block], topk_ids, -1).int(), topk_weights, counts, load)


def _held(physical: Tensor, held: range) -> Tensor:
    return torch.where((physical >= held.start) & (physical < held.stop), physical - held.start, -1)


def assign_torch(
    topk_ids: Tensor, topk_weights: Tensor, held: range, counts: Tensor, load: Tensor | None = None
) -> Assignment:
    """For tokens that another rank has routed: `topk_ids` [tokens, top_k] are physical experts."""
    return _listed(_held(topk_ids, held), topk_weights, counts, load)


def _listed(topk_ids: Tensor, topk_weights: Tensor, counts: Tensor, load: Tensor | None) -> Assignment:
    owners, picks = topk_ids.flatten().sort(stable=True)
    picks = picks[owners >= 0]
    owners = owners[owners >= 0]
    counts += owners.bincount(minlength=len(counts))
    if load is not None:
        load += counts
    members = topk_ids.new_zeros(len(counts), len(topk_ids))
    members[owners, torch.arange(len(owners), device=picks.device) - (counts.cumsum(0) - counts)[owners]] = picks.int()
    return Assignment(topk_ids=topk_ids, topk_weights=topk_weights, counts=counts, members=members)


@triton.jit
def _top_k(values: Value, TOP_K: constexpr, BLOCK: constexpr) -> Value:
    """The indices of the largest, best first, and the lower of equals first.

    A warp reduces int32 in one instruction, so the floats become integers of the same order.
    """
    bits = values.to(tl.int32, bitcast=True)
    keys = bits ^ (bits >> 31 & 0x7FFFFFFF)
    index = tl.arange(0, values.shape[0])
    chosen = tl.zeros([BLOCK], tl.int32)
    for rank in range(TOP_K):
        winner = tl.min(tl.where(keys == tl.max(keys), index, 1 << 30))
        chosen = tl.where(tl.arange(0, BLOCK) == rank, winner, chosen)
        keys = tl.where(index == winner, -(1 << 31), keys)
    return chosen


@triton.jit
def _score(logit: Value, SCORING: constexpr) -> Value:
    return tl.sigmoid(logit) if SCORING == "sigmoid" else tl.sqrt(softplus(logit))


@triton.jit
def _times_named(named: Pointer, expert: Value, TOP_K: constexpr) -> Value:
    times = tl.zeros(expert.shape, tl.float32)
    for pick in tl.static_range(TOP_K):
        times += (tl.load(named + pick) == expert).to(tl.float32)
    return times


@triton.jit
def _enlist(
    local: Value, number: Value, mine: Value, counts: Pointer, members: Pointer, load: Pointer, tokens: Value
) -> None:
    """The order within a list varies from run to run; no result depends on it."""
    if tokens == 1:  # its experts are distinct, and an atomic's answer takes half a microsecond
        tl.store(counts + local, 1, mine)
        tl.store(members + local, number, mine)
    else:
        tl.store(members + local * tokens + tl.atomic_add(counts + local, 1, mine, sem="relaxed"), number, mine)
    if load is not None:
        tl.atomic_add(load + local, 1, mine, sem="relaxed")


@triton.jit(
    do_not_specialize=["tokens", "block", "copy_offset"], do_not_specialize_on_alignment=["load", "record", "ids"]
)
def _route(
    logits: Pointer, bias: Pointer, live: Pointer, topk_ids: Pointer, topk_weights: Pointer, counts: Pointer,
    members: Pointer, load: Pointer, table: Pointer, record: Pointer, ids: Pointer, named: Pointer, tokens: Value,
    block: Value, copy_offset: Value,
    GROUPS: constexpr, GROUP_SIZE: constexpr, TOP_K: constexpr, TOP_GROUPS: constexpr, BEST_TWO: constexpr,
    SCORING: constexpr, NORMALIZE: constexpr, SCALE: constexpr, FIRST: constexpr, HELD: constexpr, SHARED: constexpr,
    EP_RANK: constexpr, EP: constexpr, FIRST_IDENTITY: constexpr, ADDS_IDENTITY: constexpr, BLOCK_G: constexpr,
    BLOCK_E: constexpr, BLOCK_P: constexpr, RECORD_ROW: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0)
    group = tl.arange(0, BLOCK_G)
    member = tl.arange(0, BLOCK_E)[None, :]
    exists = (group[:, None] < GROUPS) & (member < GROUP_SIZE)
    expert = group[:, None] * GROUP_SIZE + member
    pick = tl.arange(0, BLOCK_P)
    real = token % block + 0 * pick < tl.load(live + token // block)
    shift = 0.0 if bias is None else tl.load(bias + expert, exists, 0.0)
    await_inputs(PDL)
    logits += token * GROUPS * GROUP_SIZE
    scores = tl.load(logits + expert, exists, -float("inf"))
    if SCORING == "softmax":
        largest = tl.max(scores)
        scores = tl.exp(scores - largest)
        total = tl.sum(scores)
        scores /= total
    else:
        scores = _score(scores, SCORING)
    if named is not None:
        named += tl.load(ids + token) * TOP_K
        scores = _times_named(named, expert, TOP_K)
    # NaN must still pick distinct experts that exist, or the lists would overflow.
    choice = tl.where(exists, tl.where(scores + shift > -1e30, scores + shift, -1e30), -float("inf"))

    if TOP_GROUPS < GROUPS:
        merit = tl.max(choice, 1)
        if BEST_TWO:
            best = tl.min(tl.where(choice == merit[:, None], member, 1 << 30), 1)
            merit += tl.max(tl.where(member == best[:, None], -float("inf"), choice), 1)
        is_tied = (merit[None, :] == merit[:, None]) & (group[None, :] < group[:, None])
        ahead = tl.sum(((merit[None, :] > merit[:, None]) | is_tied).to(tl.int32), 1)
        choice = tl.where((ahead < TOP_GROUPS)[:, None], choice, -float("inf"))

    cell = _top_k(tl.reshape(choice, [BLOCK_G * BLOCK_E]), TOP_K, BLOCK_P)
    chosen = cell // BLOCK_E * GROUP_SIZE + cell % BLOCK_E
    logit = tl.load(logits + chosen)
    weight = tl.exp(logit - largest) / total if SCORING == "softmax" else _score(logit, SCORING)
    if named is not None:
        weight *= _times_named(named, chosen, TOP_K)
    weight = tl.where(pick < TOP_K, weight, 0.0)
    if NORMALIZE:
        weight /= tl.sum(weight) + 1e-20

    routed = pick < TOP_K
    if record is not None:
        tl.store(record + token * RECORD_ROW + pick, chosen.to(record.dtype.element_ty), routed)
    used = pick < TOP_K + SHARED
    physical = tl.where(chosen < FIRST_IDENTITY, chosen, -1)
    if table is not None:
        first = tl.load(table + physical, physical >= 0, 0)
        end = tl.load(table + physical + 1, physical >= 0, 1)
        physical = tl.load(table + first + (copy_offset + token) % (end - first), physical >= 0, -1)
    local = tl.where(routed, physical - FIRST, HELD + pick - TOP_K)
    mine = real & used & tl.where(routed, (local >= 0) & (local < HELD), token % EP + 0 * pick == EP_RANK)
    number = token * (TOP_K + SHARED) + pick
    absent = tl.where(real & routed & (chosen >= FIRST_IDENTITY), IDENTITY if ADDS_IDENTITY else -1, -1)
    tl.store(topk_ids + number, tl.where(mine, local, absent), used)
    tl.store(topk_weights + number, tl.where(routed, weight * SCALE, 1.0), used)
    _enlist(local, number, mine, counts, members, load, tokens)


class Route(NamedTuple):
    """The arguments of `route` after the logits, for a kernel that makes those itself and calls `route_token`."""

    bias: Tensor | None
    rule: RoutingRule
    local: LocalExperts
    live: Tensor
    counts: Tensor
    load: Tensor | None = None
    record: Tensor | None = None
    hashed: Hashed | None = None

    def prepare(self, logits: Tensor) -> tuple[Assignment, dict[str, Any]]:
        """The outputs, and the kernel's arguments by name."""
        bias, rule, local, live, counts, load, record, hashed = self
        tokens, choices = logits.shape
        picks = rule.top_k + local.shared
        groups = rule.groups if rule.top_groups < rule.groups else 1
        assignment = Assignment(
            topk_ids=counts.new_empty(tokens, picks),
            topk_weights=logits.new_empty(tokens, picks),
            counts=counts,
            members=counts.new_empty(len(local), tokens),
        )
        ids, named = hashed or (None, None)
        return assignment, dict(
            logits=logits, bias=bias, live=live, **assignment._asdict(), load=load, table=local.table, record=record,
            ids=ids, named=named, tokens=tokens, block=tokens // len(live), copy_offset=local.copy_offset,
            GROUPS=groups, GROUP_SIZE=choices // groups, TOP_K=rule.top_k, TOP_GROUPS=rule.top_groups,
            BEST_TWO=rule.group_by_best_two, SCORING=rule.scoring, NORMALIZE=rule.normalize, SCALE=rule.scale,
            FIRST=local.routed.start, HELD=len(local.routed), SHARED=local.shared, EP_RANK=local.ep_rank,
            EP=local.ep, BLOCK_G=block_for(groups, 1), BLOCK_E=block_for(choices // groups, 2),
            BLOCK_P=block_for(picks, 2), FIRST_IDENTITY=choices - rule.identity_experts,
            ADDS_IDENTITY=local.adds_identity, RECORD_ROW=0 if record is None else record.stride(0),
        )  # fmt: skip


def with_constants_packed(arguments: dict[str, Any]) -> dict[str, Any]:
    """Those of `Route.prepare`, with the constants as the one tuple `routing`, in the kernel's order.

    The pointers stay apart, since in a tuple each alignment of theirs would be a kernel to compile.
    """
    constants = [name for name in _route.arg_names if name.isupper() and name in arguments]
    others = {name: value for name, value in arguments.items() if name not in constants}
    return others | {"routing": tuple(constexpr(arguments[name]) for name in constants)}


route_token = _route  # as a function of another kernel, for token `program_id(0)`


def route_triton(
    logits: Tensor,
    bias: Tensor | None,
    rule: RoutingRule,
    local: LocalExperts,
    live: Tensor,
    counts: Tensor,
    load: Tensor | None = None,
    record: Tensor | None = None,
    hashed: Hashed | None = None,
) -> Assignment:
    assignment, arguments = Route(bias, rule, local, live, counts, load, record, hashed).prepare(logits)
    launch(_route, (len(logits),), **arguments, num_warps=1)
    return assignment


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["load"])
def _assign(
    physical: Pointer, topk_ids: Pointer, counts: Pointer, members: Pointer, load: Pointer, tokens: Value,
    PICKS: constexpr, FIRST: constexpr, HELD: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    number = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    local = tl.load(physical + number, number < tokens * PICKS, -1) - FIRST
    mine = (local >= 0) & (local < HELD)
    tl.store(topk_ids + number, tl.where(mine, local, -1), number < tokens * PICKS)
    _enlist(local, number, mine, counts, members, load, tokens)


def assign_triton(
    topk_ids: Tensor, topk_weights: Tensor, held: range, counts: Tensor, load: Tensor | None = None
) -> Assignment:
    tokens, picks = topk_ids.shape
    local_ids = torch.empty_like(topk_ids)
    members = topk_ids.new_empty(len(held), tokens)
    launch(
        _assign, (ceil_div(tokens * picks, 128),), topk_ids, local_ids, counts, members, load, tokens,
        PICKS=picks, FIRST=held.start, HELD=len(held), BLOCK=128,
    )  # fmt: skip
    return Assignment(topk_ids=local_ids, topk_weights=topk_weights, counts=counts, members=members)


route = by_device(route_triton, route_torch)
assign = by_device(assign_triton, assign_torch)
