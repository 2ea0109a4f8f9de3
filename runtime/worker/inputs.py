"""Packs a plan into the tensors that its step reads, with one upload."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from latentserve.kernels.prefill_attention import TILE_QUERIES
from latentserve.kernels.states import BLOCK_TOKENS, Runs
from latentserve.protocol import PromptEmbeds
from latentserve.runtime.messages import ANY_POSITION, DecodeGraph, Eager, Header, Masks, Plan, PrefillGraph, Work
from latentserve.runtime.settings import Settings
from latentserve.runtime.step_forms import GRAPH_CHUNKS

from .arrangement import Arrangement, Ints, arrange, runs_of, shifted_ids
from .kv_cache import AttentionInputs, KvCache
from .rows import RowChanges, Rows, pack_masks
from .transfers import Upload

BUFFER_INTS = 1 << 18  # far more than a graph's inputs, which come first; other arrays may overflow


class DraftInputs(NamedTuple):
    shifted_ids: Tensor  # [tokens] the id after each; 0 where this step samples it
    rows: Tensor  # those that get drafts: decode rows, then chunks that sample, then the null row
    live: Tensor  # [dp] each replica's such rows


class StateCopies(NamedTuple):
    """Each is [copies, (target, source, limit)]."""

    restores: Tensor | None
    saves: Tensor | None


@dataclass(frozen=True, kw_only=True)
class StepInputs:
    header: Header
    live: Tensor  # [dp] each replica's tokens before its padding
    decode_rows: Tensor  # a graph's are padded with the null row
    prompt: Tensor  # [prompt tokens, (id, row, position)]
    attention: AttentionInputs
    prefix_passes: list[tuple[Tensor, Tensor]]  # cells of the flat block table, and tiles
    logits_indices: Tensor | slice  # the tokens to sample after
    padded_logits_indices: Tensor | slice  # to header.num_logits, so that all ranks' collectives agree
    scoring: Tensor | None  # [(token, the id after it), header.num_scored], for prompt logprobs
    draft: DraftInputs | None
    row_changes: RowChanges
    runs: Runs | None  # if the model has per-request state
    state_copies: StateCopies
    sample_rows: Tensor | None = None  # in a step with forks, which sample after another row's token
    page_copies: tuple[Tensor, Tensor] | None = None  # targets and sources
    prompt_embeds: dict[int, Tensor] = field(default_factory=dict)  # by their first token


def _padded(values: ArrayLike, size: int) -> Ints:
    """With zeros after the last row."""
    array = np.asarray(values, np.int32)
    padded = np.zeros((size, *array.shape[1:]), np.int32)
    padded[: len(array)] = array
    return padded


class Packer:
    def __init__(self, settings: Settings, rows: Rows, kv_cache: KvCache, device: torch.device) -> None:
        self._settings = settings
        self._rows = rows
        self._prefix_pass_tokens = kv_cache.prefix_pass_tokens
        self._has_state = bool(kv_cache.states.slots)
        self._buffer = torch.zeros(BUFFER_INTS, dtype=torch.int32, device=device)
        self._masks_buffer = torch.zeros_like(self._buffer)

    def pack(self, plan: Plan) -> StepInputs:
        """What a graph reads is added first, in sizes that follow from the step's form alone."""
        upload = Upload(self._buffer)
        if isinstance(plan.header.form, DecodeGraph):
            inputs = self._pack_decode(plan.header, plan.work, plan.header.form.rows, upload)
        else:
            inputs = self._pack_mixed(plan.header, plan.work, upload)
        upload.send()
        return inputs

    def pack_masks(self, masks: Masks) -> tuple[RowChanges, Tensor]:
        """Also the skipped rows' indices. The step's inputs are still in use, so these have memory of their own."""
        upload = Upload(self._masks_buffer)
        packed = RowChanges(None, None, pack_masks(masks.masks, upload)), upload.add(masks.skipped)
        upload.send()
        return packed

    def _pack_decode(self, header: Header, work: Work, batch_size: int, upload: Upload) -> StepInputs:
        live = upload.add(header.live)
        padded_rows = _padded(np.frombuffer(work.decode_rows, np.int32), self._settings.padded(batch_size))
        rows = upload.add(padded_rows)
        draft = runs = None
        if self._has_state:
            runs = Runs(*map(upload.add, runs_of(padded_rows[:batch_size], header.queries, (), in_blocks=False)))
        if header.drafting:
            draft = DraftInputs(upload.add(np.zeros(header.num_tokens)), rows, upload.add(header.drafting))
        return StepInputs(
            header=header,
            live=live,
            decode_rows=rows[:batch_size],
            prompt=rows[:0].view(0, 3),
            attention=AttentionInputs.all_paged(header.num_logits, header.queries, like=rows),
            prefix_passes=[],
            logits_indices=slice(header.num_logits),
            padded_logits_indices=slice(header.num_logits),
            scoring=None,
            draft=draft,
            row_changes=self._rows.pack(work, upload),
            runs=runs,
            state_copies=_state_copies(work, upload),
        )

    def _pack_runs(self, header: Header, work: Work, order: Arrangement, upload: Upload) -> Runs:
        """Blocks add in another order than single tokens do, so a deterministic engine has none."""
        in_blocks = not self._settings.deterministic
        chunks = zip(work.chunks, order.offsets, strict=True)
        table, blocks = runs_of(np.frombuffer(work.decode_rows, np.int32), header.queries, chunks, in_blocks=in_blocks)
        if isinstance(form := header.form, PrefillGraph):
            table = _padded(table, min(form.tokens, self._settings.max_running))
            blocks = _padded(blocks, in_blocks * 2 * form.tokens // BLOCK_TOKENS)
        return Runs(upload.add(table), upload.add(blocks))

    def _pack_mixed(self, header: Header, work: Work, upload: Upload) -> StepInputs:
        decode_rows = np.frombuffer(work.decode_rows, np.int32)
        decode_tokens = len(decode_rows) * header.queries
        order = arrange(decode_tokens, work.chunks, self._settings, self._prefix_pass_tokens)
        live = upload.add(header.live)
        if isinstance(header.form, PrefillGraph):
            attention = _graph_attention(header.form, order, upload)
        else:
            assert isinstance(header.form, Eager)
            attention = AttentionInputs(
                paged_tokens=order.expanded.start,
                # A row's queries share their reads of the cache, unless chunks stand among the paged tokens.
                group_size=header.queries if order.expanded.start == decode_tokens else 1,
                expanded=order.expanded,
                tiles=upload.add(order.tiles),
            )
        runs = self._pack_runs(header, work, order, upload) if self._has_state else None
        first_query = np.array([order.expanded.start - attention.expanded.start, 0, 0, 0])
        prefix_passes = [(upload.add(cells), upload.add(tiles + first_query)) for cells, tiles in order.prefix_passes]
        logits_indices = upload.add(_padded(order.sampled, header.num_logits))
        scoring = draft = sample_rows = page_copies = None
        sampling = [*decode_rows.tolist(), *(chunk.row for chunk in work.chunks if chunk.sample)]
        if any(chunk.fork_of is not None for chunk in work.chunks):
            sample_rows = upload.add(sampling)
        if copies := work.page_copies:
            page_copies = upload.add(list(copies)), upload.add(list(copies.values()))
        if header.num_scored:
            scoring = upload.add([_padded(order.scored, header.num_scored), _padded(order.targets, header.num_scored)])
        if header.drafting:
            draft = DraftInputs(
                shifted_ids=upload.add(shifted_ids(order, work.chunks, header.num_tokens)),
                rows=upload.add(_padded(sampling, self._settings.padded(max(header.drafting)))),
                live=upload.add(header.drafting),
            )
        return StepInputs(
            header=header,
            live=live,
            decode_rows=upload.add(decode_rows),
            prompt=upload.add(order.prompt),
            attention=attention,
            prefix_passes=prefix_passes,
            logits_indices=logits_indices[: len(order.sampled)],
            padded_logits_indices=logits_indices,
            scoring=scoring,
            sample_rows=sample_rows,
            page_copies=page_copies,
            prompt_embeds={
                offset: _embeddings(chunk.embeds, upload)
                for chunk, offset in zip(work.chunks, order.offsets, strict=True)
                if chunk.embeds
            },
            draft=draft,
            row_changes=self._rows.pack(work, upload),
            runs=runs,
            state_copies=_state_copies(work, upload),
        )


def _state_copies(work: Work, upload: Upload) -> StateCopies:
    restores = [(row, slot, ANY_POSITION) for row, slot in work.state_restores.items()]
    saves = [(slot, *source) for slot, source in work.state_saves.items()]
    return StateCopies(upload.add(restores) if restores else None, upload.add(saves) if saves else None)


def _embeddings(embeds: PromptEmbeds, upload: Upload) -> Tensor:
    tokens, width = embeds.shape
    words = upload.add(np.frombuffer(embeds.data + bytes(-len(embeds.data) % 4), np.int32))
    return words.view(getattr(torch, embeds.dtype))[: tokens * width].view(tokens, width)


def _graph_attention(form: PrefillGraph, order: Arrangement, upload: Upload) -> AttentionInputs:
    """A graph runs both kinds of attention in fixed sizes. `is_paged` and `tiles` say which counts for a token."""
    paged = order.expanded.start
    tiles = order.tiles + np.array([paged, 0, paged, 0])  # queries and keys count from token 0
    return AttentionInputs(
        paged_tokens=form.paged_tokens,
        group_size=1,
        expanded=slice(0, form.tokens),
        tiles=upload.add(_padded(tiles, form.tokens // TILE_QUERIES + GRAPH_CHUNKS)),
        is_paged=upload.add(np.arange(form.paged_tokens) < paged),
    )
