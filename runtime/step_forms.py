"""A step's form: which CUDA graph runs it, if any, and which of its prefill chunks attend over the paged cache.

The scheduler and the workers both follow these rules. The scheduler picks the graph, because NCCL needs
all ranks of a collective to run it from graphs that were captured together, or all without one.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence

from .messages import Chunk, DecodeGraph, Eager, PrefillGraph, StepForm, Work
from .settings import Settings

# Paged attention reads a prefix once for each new token; expanding it costs about as much as 40 reads.
SHORT_EXTENSION = 32
GRAPH_CHUNKS = 64  # the most expanded chunks in a graph
LEAST_PACKED = 64  # tokens
LEAST_DEALT = 16  # for fewer samples, a second collective costs more than the bytes that dealing them out saves


def choose_form(live: int, queries: int, works: Sequence[Work], settings: Settings) -> tuple[StepForm, int]:
    """The form that fits every replica's work, and the tokens that each pads to. `live` is the busiest one's."""
    only_decodes = not any(work.chunks for work in works)
    if only_decodes and (batch_size := _bucket(graph_rows(queries, settings), live // queries)):
        return DecodeGraph(batch_size, queries), settings.padded(batch_size * queries)
    tokens = settings.padded(_bucket(settings.graph_tokens, live) or live)
    return prefill_graph(tokens, queries, works, settings) or Eager(), tokens


def graph_rows(queries: int, settings: Settings) -> list[int]:
    """The batch sizes that have a decode graph. Steps that leave their drafts out have every other large one."""
    if queries == settings.queries:
        return settings.graph_rows
    return sorted(rows for rows in settings.graph_rows[::-2] if rows > settings.always_draft_rows)


def _bucket(sizes: list[int], needed: int) -> int | None:
    """The smallest of the ascending `sizes` that holds `needed`."""
    index = bisect_left(sizes, needed)
    return sizes[index] if index < len(sizes) else None


def packs(settings: Settings) -> bool:
    """Whether steps with prefill give the MLPs live tokens alone. The order of their sums then follows the batch."""
    layout = settings.layout
    return layout.dp > 1 and layout.moe_dispatch != "all-to-all" and not settings.deterministic


def packed_tokens(live: int) -> int:
    """What the MLPs are sized for, for all replicas' `live` tokens. A doubling has four such buckets."""
    granule = max(LEAST_PACKED, 1 << live.bit_length() >> 3)
    return max(granule, live + -live % granule)


def packed_buckets(settings: Settings) -> list[int]:
    """Of a micro-batch. With overlap, a step that stays whole has no more live tokens than half of the largest."""
    most = settings.layout.dp * settings.padded(settings.max_step_tokens) // settings.most_micro_batches
    buckets = [LEAST_PACKED] if packs(settings) else []
    while buckets and buckets[-1] < most:
        buckets.append(packed_tokens(buckets[-1] + 1))
    return buckets


def most_paged_tokens(settings: Settings) -> int:
    return max(settings.max_running * settings.queries, 1024)


def paged_chunks(decode_tokens: int, chunks: Sequence[Chunk], settings: Settings) -> list[bool]:
    """Single tokens and forks always; short extensions while there is room."""
    room = most_paged_tokens(settings) - decode_tokens - sum(len(chunk.tokens) == 1 for chunk in chunks)
    paged = []
    for chunk in chunks:
        size = len(chunk.tokens)
        extends = chunk.start > 0 and 1 < size <= min(SHORT_EXTENSION, room)
        if extends:
            room -= size
        paged.append(extends or size <= 1)
    return paged


def graph_paged_tokens(tokens: int, settings: Settings) -> int:
    """Of the two graphs for `tokens`, one has this many paged tokens, and the other none."""
    return min(tokens, settings.max_running * settings.queries)


def prefill_graph(tokens: int, queries: int, works: Sequence[Work], settings: Settings) -> PrefillGraph | None:
    """The graph that fits every replica's work, if there is one. `tokens` is the header's."""
    if not settings.graph_tokens or tokens > settings.padded(settings.graph_tokens[-1]):
        return None
    most = 0
    for work in works:
        if any(chunk.embeds for chunk in work.chunks):  # a graph looks all its tokens up
            return None
        decode_tokens = work.num_decodes * queries
        paged = paged_chunks(decode_tokens, work.chunks, settings)
        expanded = [chunk for chunk, is_paged in zip(work.chunks, paged, strict=True) if not is_paged]
        if len(expanded) > GRAPH_CHUNKS:
            return None
        short = sum(len(chunk.tokens) for chunk in work.chunks) - sum(len(chunk.tokens) for chunk in expanded)
        most = max(most, decode_tokens + short)
    room = graph_paged_tokens(tokens, settings)
    return None if most > room else PrefillGraph(tokens, paged_tokens=room if most else 0)


def drawn_by_a_rank(samples: int, tp: int, queries: int) -> int:
    """A row's queries stay together, and compiled kernels assume that a share starts at a multiple of 16 bytes."""
    if samples < LEAST_DEALT:
        return samples
    share = -(-samples // tp)
    return min(samples, share + -share % math.lcm(4, queries))
