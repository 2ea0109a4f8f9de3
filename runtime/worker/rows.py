"""What the device keeps for each request row, and how a plan's admissions, pages and masks change it."""

import math
import struct
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from latentserve.kernels.rows import RowProgress
from latentserve.kernels.sampling import ADJUSTED, GENERATED, IN_PROMPT, MASKED, STOPS, RowSettings
from latentserve.runtime.messages import Admission, Work, mask_words
from latentserve.runtime.settings import Settings

from .transfers import Upload

GREEDY_BELOW = 1e-5  # dividing by a lower temperature could overflow


def _is_adjusted(admission: Admission) -> bool:
    return bool(admission.history or admission.params.logit_bias or admission.params.min_tokens)


def _settings_cells(admission: Admission, vocab_size: int) -> NDArray[np.int32]:
    """A row of RowSettings.integers, the bits of RowSettings.reals, and the row's limit."""
    params = admission.params
    top_k = params.top_k if 0 < params.top_k < vocab_size else 0
    integers = [
        top_k,
        admission.seed & 0xFFFFFFFF,
        admission.seed >> 32,
        0 if admission.masked else admission.prompt_length - 1 + params.min_tokens,  # masks see to min_tokens
        ADJUSTED.value * _is_adjusted(admission) | MASKED.value * admission.masked,
        bool(top_k or params.top_p < 1 or params.min_p),
    ]
    reals = [
        0 if params.temperature < GREEDY_BELOW or top_k == 1 else params.temperature,
        params.top_p,
        math.log(params.min_p) if params.min_p else -math.inf,
        params.frequency_penalty,
        params.presence_penalty,
        params.repetition_penalty,
    ]
    limit = admission.prompt_length - 1 + (params.max_tokens or 1)
    return np.frombuffer(struct.pack("=6I6fI", *integers, *reals, limit), np.int32)


def _marks_and_bias(admission: Admission, vocab_size: int) -> NDArray[np.int32]:
    """[tokens that have either, (row, token, mark, bits of the bias)]"""
    params, history = admission.params, np.array(admission.history, np.int64)
    marks = np.bincount(history[admission.prompt_length :], minlength=vocab_size) * GENERATED.value
    marks[history[: admission.prompt_length]] |= IN_PROMPT.value
    marks[params.stop_token_ids or []] |= STOPS.value
    bias = np.zeros(vocab_size, np.float32)
    for token, value in (params.logit_bias or {}).items():
        bias[token] = value
    tokens = np.flatnonzero((marks != 0) | (bias != 0))
    columns = [np.full_like(tokens, admission.row), tokens, marks[tokens], bias[tokens].view(np.int32)]
    return np.stack(columns, axis=1).astype(np.int32)


class Rows:
    def __init__(self, settings: Settings, device: torch.device) -> None:
        def zeros(*columns: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.zeros(settings.max_running + 1, *columns, dtype=dtype, device=device)

        self._vocab_size = vocab_size = settings.vocab_size
        # The small tables lie in one tensor, so that one launch makes a step's changes. Each starts on 16 bytes.
        rows, widths = settings.max_running + 1, (6, 6, 1, settings.pages_for(settings.max_model_len))
        self._cells = torch.zeros(sum(widths) * (rows + -rows % 4), dtype=torch.int32, device=device)
        parts = self._cells.split([width * (rows + -rows % 4) for width in widths])
        integers, reals, limits, page_table = (
            part.view(-1, width)[:rows] for part, width in zip(parts, widths, strict=True)
        )
        # Row r's settings lie at first_cells + r * row_strides.
        tables, self._row_strides = (integers, reals, limits), np.repeat(widths[:3], widths[:3])
        self._first_cells = np.concatenate([np.arange(len(each[0])) + int(each.storage_offset()) for each in tables])

        pending, self._masks = zeros(settings.queries), zeros(mask_words(vocab_size))
        limits = limits.fill_(1).view(-1)
        self.progress = RowProgress(
            zeros(), pending, page_table, settings.page_size, limits if settings.draft_tokens else None
        )
        marks, bias = zeros(vocab_size), zeros(vocab_size, dtype=torch.float32)
        self.settings = RowSettings(reals.view(torch.float32), integers, marks, bias, pending, self._masks)

    def _changed_cells(self, work: Work) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """(places, which are int64 seen as pairs; their new values)"""
        table, (row, index, page) = self.progress.page_table, np.array(work.pages, np.int64).reshape(-1, 3).T
        places = [int(table.storage_offset()) + row * table.shape[1] + index]
        places += [self._first_cells + admission.row * self._row_strides for admission in work.admissions]
        settings = [_settings_cells(admission, self._vocab_size) for admission in work.admissions]
        return np.concatenate(places, dtype=np.int64).view(np.int32), np.hstack([page, *settings]).astype(np.int32)

    def stage(self, work: Work, upload: Upload) -> Callable[[], None]:
        """Add the changes to `upload`. The returned function applies them once that is on the device."""
        adjusted = [admission for admission in work.admissions if _is_adjusted(admission)]
        if work.pages or work.admissions:
            places, changed = map(upload.add, self._changed_cells(work))
        if adjusted:
            cleared = upload.add([admission.row for admission in adjusted])
            entries = upload.add(np.concatenate([_marks_and_bias(entry, self._vocab_size) for entry in adjusted]).T)
        if work.masks:
            masked = upload.add(list(work.masks))
            masks = upload.add(np.frombuffer(b"".join(work.masks.values()), np.int32).reshape(len(work.masks), -1))

        def apply() -> None:
            if work.pages or work.admissions:
                self._cells.scatter_(0, upload.view(places).view(torch.int64), upload.view(changed))
            if adjusted:
                row, token, mark, bias = upload.view(entries)
                for dense, values in ((self.settings.marks, mark), (self.settings.bias, bias.view(torch.float32))):
                    dense.index_fill_(0, upload.view(cleared).long(), 0)
                    dense[row, token] = values
            if work.masks:
                self._masks[upload.view(masked)] = upload.view(masks)

        return apply
