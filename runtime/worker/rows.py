"""What the device keeps for each request row, and how a plan's admissions, pages and masks change it."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from latentserve.kernels.rows import RowProgress
from latentserve.kernels.sampling import (
    ADJUSTED,
    FILTERED,
    GENERATED,
    IN_PROMPT,
    MASKED,
    RESCORED,
    STOPS,
    FloatParams,
    IntParams,
    SamplingState,
)
from latentserve.runtime.messages import EMBEDDED, Admission, Work, mask_words
from latentserve.runtime.settings import Settings

from .transfers import Upload

GREEDY_BELOW = 1e-5  # dividing by a lower temperature could overflow
LOGPROB_FLAGS = {None: 0, "temperature": RESCORED.value, "filters": RESCORED.value | FILTERED.value}


class Scatter(NamedTuple):
    indices: Tensor
    values: Tensor


class RowChanges(NamedTuple):
    cells: Scatter | None  # of the small tables; the indices are int64 seen as pairs
    adjustments: Scatter | None  # the rows to clear; [(row, token, count, bits of the bias), entries]
    masks: Scatter | None  # by row


def _is_adjusted(admission: Admission) -> bool:
    """Whether the row has penalties, a bias or stop tokens to hold back."""
    return bool(admission.history or admission.params.logit_bias or admission.params.min_tokens)


def _row_cells(admission: Admission, vocab_size: int) -> NDArray[np.int32]:
    """A row of each small table but the block table, in their order."""
    params = admission.params
    top_k = params.top_k if 0 < params.top_k < vocab_size else 0
    last_prompt_position = admission.prompt_length - 1
    first_stop = 0 if admission.masked else last_prompt_position + params.min_tokens  # masks enforce it themselves
    flags = (ADJUSTED.value if _is_adjusted(admission) else 0) | (MASKED.value if admission.masked else 0)
    is_greedy = params.temperature < GREEDY_BELOW or (top_k == 1 and params.logprobs_after != "temperature")
    int_params = IntParams(
        top_k=top_k,
        seed_low=admission.seed & 0xFFFFFFFF,
        seed_high=admission.seed >> 32,
        first_stop_position=first_stop,
        flags=flags | LOGPROB_FLAGS[None if params.logprobs is None else params.logprobs_after],
        truncated=bool(top_k or params.top_p < 1 or params.min_p),
    )
    float_params = FloatParams(
        temperature=0 if is_greedy else params.temperature,
        top_p=params.top_p,
        log_min_p=math.log(params.min_p) if params.min_p else -math.inf,
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        repetition_penalty=params.repetition_penalty,
    )
    limit = last_prompt_position + (params.max_tokens or 1)
    parts = np.array(int_params, np.uint32), np.array(float_params, np.float32), np.array([limit], np.uint32)
    return np.frombuffer(b"".join(part.tobytes() for part in parts), np.int32)


def _adjustments(admission: Admission, vocab_size: int) -> NDArray[np.int32]:
    """[tokens that have a count or a bias, (row, token, count, bits of the bias)]"""
    params = admission.params
    history = np.array(admission.history, np.int64)
    counts = np.bincount(history[admission.prompt_length :], minlength=vocab_size) * GENERATED.value
    prompt = history[: admission.prompt_length]
    counts[prompt[prompt != EMBEDDED]] |= IN_PROMPT.value
    counts[params.stop_token_ids or []] |= STOPS.value
    bias = np.zeros(vocab_size, np.float32)
    for token, value in (params.logit_bias or {}).items():
        bias[token] = value
    tokens = np.flatnonzero((counts != 0) | (bias != 0))
    columns = [np.full_like(tokens, admission.row), tokens, counts[tokens], bias[tokens].view(np.int32)]
    return np.stack(columns, axis=1).astype(np.int32)


def pack_masks(masks: dict[int, bytes], upload: Upload) -> Scatter | None:
    if not masks:
        return None
    words = np.frombuffer(b"".join(masks.values()), np.int32).reshape(len(masks), -1)
    return Scatter(upload.add(list(masks)), upload.add(words))


class Rows:
    def __init__(self, settings: Settings, device: torch.device) -> None:
        rows = settings.max_running + 1  # and the null row
        vocab_size = self._vocab_size = settings.vocab_size

        def zeros(*columns: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(rows, *columns, dtype=dtype, device=device)

        # The small tables lie in one tensor, so that one launch makes a step's changes. Each starts on 16 bytes.
        widths = len(IntParams._fields), len(FloatParams._fields), 1, settings.pages_for(settings.max_model_len)
        sizes = [width * (rows + -rows % 4) for width in widths]
        self._cells = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        tables = [part.view(-1, width)[:rows] for part, width in zip(self._cells.split(sizes), widths, strict=True)]
        int_params, float_params, limits, block_table = tables
        # Row r's `_row_cells` lie at first_cells + r * row_strides.
        self._first_cells = np.concatenate(
            [np.arange(len(each[0])) + int(each.storage_offset()) for each in tables[:-1]]
        )
        self._row_strides = np.repeat(widths[:-1], widths[:-1])

        next_ids = zeros(settings.queries)
        self._masks = zeros(mask_words(vocab_size))
        self.progress = RowProgress(
            lengths=zeros(),
            next_ids=next_ids,
            block_table=block_table,
            page_size=settings.page_size,
            limits=limits.fill_(1).view(-1) if settings.draft_tokens else None,
        )
        self.sampling = SamplingState(
            float_params=float_params.view(torch.float32),
            int_params=int_params,
            token_counts=zeros(vocab_size),
            bias=zeros(vocab_size, dtype=torch.float32),
            next_ids=next_ids,
            masks=self._masks,
        )

    def pack(self, work: Work, upload: Upload) -> RowChanges:
        cells = adjustments = None
        if work.block_table_changes or work.admissions:
            table = self.progress.block_table
            row, column, page = np.array(work.block_table_changes, np.int64).reshape(-1, 3).T
            index = [int(table.storage_offset()) + row * table.shape[1] + column]
            index += [self._first_cells + admission.row * self._row_strides for admission in work.admissions]
            values: list[NDArray[np.integer]] = [
                page,
                *(_row_cells(admission, self._vocab_size) for admission in work.admissions),
            ]
            pairs = np.concatenate(index, dtype=np.int64).view(np.int32)
            cells = Scatter(upload.add(pairs), upload.add(np.hstack(values)))
        if adjusted := [admission for admission in work.admissions if _is_adjusted(admission)]:
            entries = np.concatenate([_adjustments(admission, self._vocab_size) for admission in adjusted])
            adjustments = Scatter(upload.add([admission.row for admission in adjusted]), upload.add(entries.T))
        return RowChanges(cells, adjustments, pack_masks(work.masks, upload))

    def apply(self, changes: RowChanges) -> None:
        cells, adjustments, masks = changes
        if cells:
            self._cells.scatter_(0, cells.indices.view(torch.int64), cells.values)
        if adjustments:
            row, token, count, bias = adjustments.values
            for dense, values in ((self.sampling.token_counts, count), (self.sampling.bias, bias.view(torch.float32))):
                dense.index_fill_(0, adjustments.indices.long(), 0)
                dense[row, token] = values
        if masks:
            self._masks[masks.indices] = masks.values
