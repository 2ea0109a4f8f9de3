"""Orders a step's prompt chunks and picks the form of attention for each. Host arithmetic only.

Decode rows and short extensions take paged attention. Other chunks are expanded, and so are
their cached prefixes, in passes of bounded size.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from latentserve.kernels.prefill_attention import Segment, tile_segments
from latentserve.kernels.states import BLOCK_TOKENS, Run
from latentserve.runtime.messages import Chunk
from latentserve.runtime.settings import Settings
from latentserve.runtime.step_forms import paged_chunks

Ints = NDArray[np.int32]


@dataclass(frozen=True, kw_only=True)
class Arrangement:
    prompt: Ints  # [prompt tokens, (id, row, position)]; they follow the decode tokens
    offsets: list[int]  # each chunk's first token
    expanded: slice
    tiles: Ints  # of the causal pass, counted from the first expanded token
    prefix_passes: list[tuple[Ints, Ints]]  # cells of the flat block table, and tiles
    sampled: list[int]  # the tokens to sample after, and
    scored: list[int]  # to score, in the plan's order
    targets: list[int]  # the id after each scored token


def arrange(decode_tokens: int, chunks: list[Chunk], settings: Settings, pass_tokens: int) -> Arrangement:
    """`pass_tokens` is the size of a prefix pass, or 0 if the model expands no prefix."""
    is_paged = paged_chunks(decode_tokens, chunks, settings)
    short = [index for index, paged in enumerate(is_paged) if paged]
    long = [index for index, paged in enumerate(is_paged) if not paged]
    offsets = [0] * len(chunks)
    end = decode_tokens
    for index in short + long:
        offsets[index] = end
        end += len(chunks[index].tokens)
    first_expanded = offsets[long[0]] if long else end

    prompt = np.empty((end - decode_tokens, 3), np.int32)
    sampled = list(range(decode_tokens))
    scored: list[int] = []
    targets: list[int] = []
    for chunk, offset in zip(chunks, offsets, strict=True):
        size = len(chunk.tokens)
        ids, rows, positions = prompt[offset - decode_tokens :][:size].T
        ids[:] = chunk.tokens
        rows[:] = chunk.row
        positions[:] = np.arange(chunk.start, chunk.start + size)
        if chunk.fork_of is not None:
            sampled.append(offsets[chunk.fork_of] + len(chunks[chunk.fork_of].tokens) - 1)
        elif chunk.sample:
            sampled.append(offset + size - 1)
        scored += range(offset, offset + len(chunk.targets))
        targets += chunk.targets

    expanded = [(chunks[index], offsets[index] - first_expanded) for index in long]
    segments = (Segment(first, len(chunk.tokens), first, len(chunk.tokens)) for chunk, first in expanded)
    return Arrangement(
        prompt=prompt,
        offsets=offsets,
        expanded=slice(first_expanded, end),
        tiles=tile_segments(segments, causal=True),
        prefix_passes=_prefix_passes(expanded, settings, pass_tokens) if pass_tokens else [],
        sampled=sampled,
        scored=scored,
        targets=targets,
    )


def shifted_ids(order: Arrangement, chunks: list[Chunk], tokens: int) -> Ints:
    """[tokens]: the id after each prompt token, and 0 where that is still to be sampled."""
    ids = np.zeros(tokens, np.int32)
    for chunk, offset in zip(chunks, order.offsets, strict=True):
        ids[offset : offset + len(chunk.tokens)] = [*chunk.tokens[1:], chunk.next_token]
    return ids


def runs_of(
    decode_rows: Ints, queries: int, chunks: Iterable[tuple[Chunk, int]], *, in_blocks: bool
) -> tuple[Ints, Ints]:
    """A step's `Runs`, from its chunks and their first tokens."""
    decodes = np.tile(np.array(Run(row=0, first=0, size=queries, settles=0), np.int32), (len(decode_rows), 1))
    decodes[:, 0] = decode_rows
    decodes[:, 1] = queries * np.arange(len(decode_rows))
    runs: list[Run] = []
    blocks: list[tuple[int, int]] = []
    for chunk, first in chunks:
        size = len(chunk.tokens)
        if in_blocks and size > BLOCK_TOKENS:
            runs.append(Run(row=chunk.row, first=first, size=size, settles=size, first_block=len(blocks)))
            blocks += ((first + done, min(BLOCK_TOKENS, size - done)) for done in range(0, size, BLOCK_TOKENS))
        elif size:
            runs.append(Run(row=chunk.row, first=first, size=size, settles=size))
    prompts = np.array(runs, np.int32).reshape(-1, len(Run._fields))
    return np.concatenate([decodes, prompts]), np.array(blocks, np.int32).reshape(-1, 2)


def _prefix_passes(expanded: list[tuple[Chunk, int]], settings: Settings, pass_tokens: int) -> list[tuple[Ints, Ints]]:
    """Pack prefixes into passes. A pass has one part of a prefix at most."""
    page_size = settings.page_size
    most_pages = settings.pages_for(pass_tokens)
    table_width = settings.pages_for(settings.max_model_len)
    passes: list[tuple[list[int], list[Segment]]] = []
    for chunk, first_query in expanded:
        pages = settings.pages_for(chunk.start)
        done = 0
        while done < pages:
            if not passes or len(passes[-1][0]) == most_pages:
                passes.append(([], []))
            cells, segments = passes[-1]
            count = min(pages - done, most_pages - len(cells))
            keys = min(count * page_size, chunk.start - done * page_size)
            segments.append(Segment(first_query, len(chunk.tokens), len(cells) * page_size, keys))
            cells += range(chunk.row * table_width + done, chunk.row * table_width + done + count)
            done += count
    return [(np.array(cells, np.int32), tile_segments(segments, causal=False)) for cells, segments in passes]
