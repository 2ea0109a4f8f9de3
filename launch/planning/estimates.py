"""From a rank's exact sizes to estimates: room for the KV cache, and the bytes and time of a decode step."""

import math
from dataclasses import replace
from typing import NamedTuple

from latentserve.kernels.selection import SCORE_BYTES
from latentserve.launch.options import GPU_MAX_RUNNING, GPU_PAGE_SIZE
from latentserve.parallel.layout import Layout
from latentserve.runtime.settings import StateSlots
from latentserve.runtime.step_forms import drawn_by_a_rank
from latentserve.runtime.worker.memory import state_that_fits

from .sizes import ModelSizes, RankSizes

GIB = 2**30
H100_MEMORY_RATE = 3.03e12  # bytes a second, as measured
# Fitted to decode steps on an H100.
MEMORY_SHARE = 0.9  # of that rate, which kernels reach
LAUNCH_SECONDS = 1.5e-6  # for a kernel in a CUDA graph to start and to drain
ATTENTION_RATE = 400e12  # FLOP a second
SELECTION_SECONDS = 12e-6  # for an indexer's top-k, and
SELECTION_RATE = 6e9  # keys a second: each row has an SM to itself
CLOSE = 1.1  # estimates this near each other are a tie


class Interconnect(NamedTuple):
    """Assumed, not measured."""

    bytes_per_second: float
    seconds: float  # for each collective


IN_A_NODE = Interconnect(300e9, 10e-6)
BETWEEN_NODES = Interconnect(50e9, 30e-6)


class Cluster(NamedTuple):
    gpu_bytes: float  # that the engine may fill
    gpus_per_node: int = 8
    memory_rate: float = H100_MEMORY_RATE

    def nodes_for(self, gpus: int) -> int:
        """Nodes take equal shares."""
        return next(nodes for nodes in range(-(-gpus // self.gpus_per_node), gpus + 1) if gpus % nodes == 0)


class Workload(NamedTuple):
    requests: int  # that decode together, on all replicas
    context: int  # tokens of each


class Estimate(NamedTuple):
    layout: Layout
    weight_bytes: int
    kv_bytes_per_token: int
    state_bytes_per_request: int
    kv_tokens: int  # of a replica
    fits: bool  # with one of the workload's requests
    holds_workload: bool
    read_bytes: int  # in a step, by the busiest rank from its memory
    sent_bytes: int  # and to other ranks
    collectives: int
    launches: int
    compute_seconds: float  # an average rank's step, without the collectives and the wait for the busiest rank
    step_seconds: float


def working_bytes(model: ModelSizes, layout: Layout) -> int:
    """A rough figure for what the worker measures as it starts, with the default limits.

    CUDA's own memory and the graphs; logits, token counts and biases for all rows; a full step's activations.
    """
    step_tokens = max(8192, 2048 * layout.dp)
    activations = 24 * step_tokens * model.config.hidden_size * model.element_bytes
    return int(1.5 * GIB) + 3 * GPU_MAX_RUNNING * model.config.vocab_size * 4 + activations


def _state_slots(model: ModelSizes, sizes: RankSizes, room: int) -> StateSlots | None:
    """What start-up makes room for, with the default limits."""
    if not sizes.state:
        return None
    page_size = max(GPU_PAGE_SIZE, model.config.page_multiple)
    return state_that_fits(
        room,
        slot_bytes=sizes.state,
        page_bytes=sizes.kv_per_token * page_size,
        most_pages=GPU_MAX_RUNNING * -(-model.config.max_position_embeddings // page_size),
        max_running=GPU_MAX_RUNNING,
    )


def _experts_read(sizes: RankSizes, layout: Layout, experts: int, tokens: int) -> tuple[float, float]:
    """The share of its routed experts that a group reads, if routing is uniform: on average, and the busiest."""
    if not experts:
        return 0.0, 0.0
    chance = sizes.expert_chance * experts / (experts + layout.redundant_experts)  # copies share an expert's tokens
    chosen = 1 - (1 - chance) ** tokens
    spread = math.sqrt(chosen * (1 - chosen) / len(layout.experts(experts)))
    return chosen, min(1.0, chosen + spread * math.sqrt(2 * math.log(layout.ep)))


def _selection_seconds(sizes: RankSizes, context: int) -> float:
    if context <= sizes.top_k:
        return 0.0
    return sum(SELECTION_SECONDS + context / tokens_per_key / SELECTION_RATE for tokens_per_key in sizes.indexers)


class GroupTraffic(NamedTuple):
    """A step's, in one group of ranks."""

    ranks: int
    collectives: int
    sent_bytes: float  # by a rank, in rings


def _traffic(model: ModelSizes, sizes: RankSizes, layout: Layout, rows: int) -> list[GroupTraffic]:
    """In a replica and over all ranks, for a step in a CUDA graph."""
    tp = layout.tp
    world = layout.world
    halves = 2 if layout.sequence_parallel else 1  # an all-gather and a reduce-scatter, or one all-reduce
    tokens = rows + -rows % tp if layout.sequence_parallel else rows
    state = model.config.hidden_size * model.element_bytes

    blocks = sizes.attentions + 1  # the embedding and the head make one more
    drawn = drawn_by_a_rank(rows, tp, queries=1)
    logits = drawn * model.config.vocab_size * 4
    sampling = 1 if drawn == rows else 2
    in_replica = GroupTraffic(tp, blocks * halves + sampling, (2 * blocks * tokens * state + logits) * (tp - 1) / tp)

    gathers = sizes.gathers if layout.sequence_parallel else [state] * len(sizes.gathers)
    per_token = sum(there + state for there in (*gathers, *sizes.dispatches))
    collectives = len(gathers) * halves + 2 * len(sizes.dispatches)
    over_all = GroupTraffic(world, collectives, per_token * tokens * layout.dp * (world - 1) / world)
    return [each for each in (in_replica, over_all) if each.ranks > 1]


def estimate(model: ModelSizes, layout: Layout, cluster: Cluster, workload: Workload) -> Estimate:
    """A step's parts do not overlap. Its GEMMs are taken to be bound by their weights' bytes."""
    sizes = model.of(layout)
    rows = -(-workload.requests // layout.dp)
    working = working_bytes(model, layout) + (2 * SCORE_BYTES if sizes.top_k else 0)  # eager steps', and the graphs'
    room = max(0, int(cluster.gpu_bytes - sizes.weights - working))
    slots = _state_slots(model, sizes, room)
    most_rows = slots.rows if slots else GPU_MAX_RUNNING
    kv_tokens = max(0, room - (slots.bytes if slots else 0)) // max(1, sizes.kv_per_token)
    shares = _experts_read(sizes, layout, model.config.routed_experts, workload.requests)
    read, busiest_read = (sizes.weights - sizes.embedding - (1 - share) * sizes.routed_experts for share in shares)
    kv_read = rows * sizes.kv_read(workload.context)
    flops = rows * sizes.attention_flops * min(workload.context, sizes.top_k or workload.context)
    rate = MEMORY_SHARE * cluster.memory_rate
    compute = read / rate + max(kv_read / rate, flops / ATTENTION_RATE) + sizes.launches * LAUNCH_SECONDS
    compute += _selection_seconds(sizes, workload.context)
    seconds = compute + (busiest_read - read) / rate
    traffic = _traffic(model, sizes, layout, rows)
    for ranks, collectives, sent in traffic:
        one_node = layout.world <= cluster.gpus_per_node or cluster.gpus_per_node % ranks == 0
        link = IN_A_NODE if one_node else BETWEEN_NODES
        seconds += collectives * link.seconds + sent / link.bytes_per_second
    return Estimate(
        layout=layout,
        weight_bytes=sizes.weights,
        kv_bytes_per_token=sizes.kv_per_token,
        state_bytes_per_request=sizes.state,
        kv_tokens=kv_tokens,
        fits=kv_tokens >= workload.context and most_rows > 0,
        holds_workload=kv_tokens >= rows * workload.context and most_rows >= min(rows, GPU_MAX_RUNNING),
        read_bytes=int(busiest_read + kv_read),
        sent_bytes=round(sum(each.sent_bytes for each in traffic)),
        collectives=sum(each.collectives for each in traffic),
        launches=sizes.launches,
        compute_seconds=compute,
        step_seconds=seconds,
    )


def best_of(estimates: list[Estimate]) -> Estimate | None:
    """The fastest that holds the workload; failing that, the one with the most cache.

    A tie goes to more expert groups: wide slices of experts make better GEMMs, which bytes do not show.
    Then it goes to more replicas, which hold more cache.
    """
    costs = {each: each.step_seconds for each in estimates if each.holds_workload} or {
        each: 1 / (each.kv_tokens * each.layout.dp) for each in estimates if each.fits
    }
    close = (each for each, cost in costs.items() if cost <= min(costs.values()) * CLOSE)
    return max(close, key=lambda each: (each.layout.ep, each.layout.dp), default=None)


def variants_of(model: ModelSizes, layout: Layout) -> list[Layout]:
    """The layout with each further flag that it can take. Every expert group gets one redundant expert."""
    variants = [
        replace(layout, moe_dispatch="all-to-all"),
        replace(layout, dense_tp=1),
        replace(layout, redundant_experts=layout.ep),
    ]
    return [each for each in variants if each.world > 1 and not model.config.problem_with(each)]


def fewest_gpus(model: ModelSizes, cluster: Cluster, context: int = 4096, above: int = 0) -> Layout | None:
    """A layout with room for one request, on the least power of two of GPUs, more than `above`."""
    for world in (1 << power for power in range(above.bit_length(), 10)):
        # More tp holds fewer weights, and more ep is quicker to build.
        for layout in sorted(model.config.layouts(world), key=lambda each: (each.tp, each.ep))[-1:]:
            if estimate(model, layout, cluster, Workload(1, context)).fits:
                return layout
    return None
