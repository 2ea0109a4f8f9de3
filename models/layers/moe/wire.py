"""What travels with a token, so that every rank can route it.

In the FP8 gather, tokens travel as the experts take them. The router needs them unrounded, so a token's own rank
computes its logits, and those travel with it in fp32. Hash routing needs the token's id.
"""

from dataclasses import replace

import torch
from torch import Tensor

from latentserve.kernels.act_quant import ActQuant, quantize_activations
from latentserve.kernels.backend import ceil_div
from latentserve.kernels.norm import Normed
from latentserve.kernels.token_rows import RowFormat, pack_rows, unpack_rows

from ...batch import Batch
from ..wire import PLAIN_WIRE, Wire
from .router import Router


class EightBitWire(Wire):
    act_quant: ActQuant

    def __init__(self, router: Router, act_quant: ActQuant, row: RowFormat, dtype: torch.dtype) -> None:
        self.act_quant = act_quant
        self.logits = row.logits
        self._router = router
        self._row = row
        self._dtype = dtype

    def pack(self, x: Normed, batch: Batch) -> Tensor:
        quantized = x.quantized_for(self.act_quant) or quantize_activations(x.values, self.act_quant)
        rows = x.values.new_empty(len(x.values), self._row.words, dtype=torch.int32)
        pack_rows(rows, self._router.logits(x.values), quantized)
        return rows

    def unpack(self, rows: Tensor, batch: Batch) -> tuple[Normed, Batch]:
        logits = rows.new_empty(len(rows), self.logits, dtype=torch.float32)
        quantized = self.act_quant.allocate(rows, len(rows), self._row.width)
        unpack_rows(rows, logits, quantized)
        unread = rows.new_empty(len(rows), self._row.width, dtype=self._dtype)  # it gives the output's shape and type
        return Normed(unread, quantized, self.act_quant), replace(batch, router_logits=logits)

    def rows_in(self, room: Tensor, hidden: int) -> Tensor:
        words = self._row.words
        return room.view(torch.int32).view(-1)[: len(room) * words].view(-1, words)


class IdWire(Wire):
    """The id leads the row as octal digits, which every floating-point type holds exactly."""

    logits = extra_columns = 8

    def __init__(self, table: Tensor) -> None:
        self._vocab_size = len(table)
        self._places = torch.tensor([8**digit for digit in range(self.logits)], dtype=torch.int32, device=table.device)

    def pack(self, x: Normed, batch: Batch) -> Tensor:
        digits = batch.own_ids()[:, None] // self._places % 8
        return torch.cat([digits.to(x.values.dtype), x.values], dim=1)

    def unpack(self, rows: Tensor, batch: Batch) -> tuple[Normed, Batch]:
        """Padding may hold any bits."""
        ids = (rows[:, : self.logits].int() * self._places).sum(1, dtype=torch.int32) % self._vocab_size
        return Normed(rows[:, self.logits :].contiguous()), replace(batch, router_ids=ids)


def choose_wire(router: Router, act_quants: set[ActQuant | None], dtype: torch.dtype) -> Wire:
    """8 bits if nothing but the router reads a token unrounded, and a row is then smaller.

    `act_quants` are those of the routed experts and of a shared one that runs apart.
    """
    if router.table is not None:
        return IdWire(router.table)
    hidden = router.hidden
    act_quant, *others = act_quants
    if act_quant is None or others or router.rule.identity_experts or hidden % 4:
        return PLAIN_WIRE
    row = RowFormat(router.routed_experts, hidden, groups=ceil_div(hidden, act_quant.group or hidden))
    return EightBitWire(router, act_quant, row, dtype) if 4 * row.words < hidden * dtype.itemsize else PLAIN_WIRE
