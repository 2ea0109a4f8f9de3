"""8-bit tokens with their scales and their router logits, as rows of int32 words that one collective can move.

The kernels only copy bits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from .act_quant import QuantizedActs
from .backend import Pointer, Value, await_inputs, block_for, by_device, launch


class RowFormat(NamedTuple):
    """A row has the logits, the values and the scales. The values and the next row start on multiples of 16 bytes."""

    logits: int
    width: int  # a multiple of 4
    groups: int

    @property
    def first_value(self) -> int:
        return self.logits + -self.logits % 4

    @property
    def first_scale(self) -> int:
        return self.first_value + self.width // 4

    @property
    def words(self) -> int:
        end = self.first_scale + self.groups
        return end + -end % 4

    @classmethod
    def of(cls, logits: Tensor, quantized: QuantizedActs) -> "RowFormat":
        return cls(logits.shape[1], quantized.values.shape[1], len(quantized.scales))


def _fields(rows: Tensor, logits: Tensor, quantized: QuantizedActs) -> list[tuple[Tensor, Tensor]]:
    """Each field's words: (in the rows, in its own tensor)."""
    row = RowFormat.of(logits, quantized)
    own = [logits.view(torch.int32), quantized.values.view(torch.int32), quantized.scales.view(torch.int32).T]
    starts = [0, row.first_value, row.first_scale]
    return [(rows.narrow(1, start, field.shape[1]), field) for start, field in zip(starts, own, strict=True)]


def pack_rows_torch(rows: Tensor, logits: Tensor, quantized: QuantizedActs) -> None:
    """Fill `rows` [tokens, words], but for the gaps. `logits` [tokens, experts] are fp32."""
    for in_rows, own in _fields(rows, logits, quantized):
        in_rows.copy_(own)


def unpack_rows_torch(rows: Tensor, logits: Tensor, quantized: QuantizedActs) -> None:
    """Fill `logits` and `quantized`."""
    for in_rows, own in _fields(rows, logits, quantized):
        own.copy_(in_rows)


@triton.jit(do_not_specialize=["tokens"])
def _copy_rows(
    rows: Pointer, logits: Pointer, values: Pointer, scales: Pointer, tokens: Value,
    WORDS: constexpr, LOGITS: constexpr, VALUES: constexpr, GROUPS: constexpr, FIRST_VALUE: constexpr,
    LOGIT_BLOCK: constexpr, VALUE_BLOCK: constexpr, GROUP_BLOCK: constexpr, PACKS: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, LOGIT_BLOCK)
    word = tl.arange(0, VALUE_BLOCK)
    group = tl.arange(0, GROUP_BLOCK)
    row = rows + token * WORDS
    in_rows = (row + expert, row + FIRST_VALUE + word, row + FIRST_VALUE + VALUES + group)
    own = (logits + token * LOGITS + expert, values + token * VALUES + word, scales + group * tokens + token)
    inside = (expert < LOGITS, word < VALUES, group < GROUPS)
    await_inputs(PDL)
    # All loads come first, or each would wait for the store before it.
    fields = ()
    for field in tl.static_range(3):
        fields += (tl.load(own[field] if PACKS else in_rows[field], inside[field]),)  # type: ignore[assignment]
    for field in tl.static_range(3):
        tl.store(in_rows[field] if PACKS else own[field], fields[field], inside[field])


def _copy(rows: Tensor, logits: Tensor, quantized: QuantizedActs, *, packs: bool) -> None:
    row = RowFormat.of(logits, quantized)
    assert rows.shape == (len(logits), row.words) and all(each.is_contiguous() for each in (rows, logits, *quantized))
    launch(
        _copy_rows, (len(rows),), rows, *(each.view(torch.int32) for each in (logits, *quantized)), len(rows),
        WORDS=row.words, LOGITS=row.logits, VALUES=row.width // 4, GROUPS=row.groups, FIRST_VALUE=row.first_value,
        LOGIT_BLOCK=block_for(row.logits), VALUE_BLOCK=block_for(row.width // 4), GROUP_BLOCK=block_for(row.groups),
        PACKS=packs,
    )  # fmt: skip


def pack_rows_triton(rows: Tensor, logits: Tensor, quantized: QuantizedActs) -> None:
    _copy(rows, logits, quantized, packs=True)


def unpack_rows_triton(rows: Tensor, logits: Tensor, quantized: QuantizedActs) -> None:
    _copy(rows, logits, quantized, packs=False)


pack_rows = by_device(pack_rows_triton, pack_rows_torch)
unpack_rows = by_device(unpack_rows_triton, unpack_rows_torch)
