"""The FP8 gather: tokens travel as the experts take them, in 8 bits.

The router needs them unrounded. So a token's own rank computes its logits, and those travel with it in fp32.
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

    def pack(self, x: Normed) -> Tensor:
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

    def rows_in(self, tokens: Tensor) -> Tensor:
        words = self._row.words
        return tokens.view(torch.int32).view(-1)[: len(tokens) * words].view(-1, words)


def choose_wire(router: Router, act_quants: set[ActQuant | None], dtype: torch.dtype) -> Wire:
    """8 bits if nothing but the router reads a token unrounded, and a row is then smaller.

    `act_quants` are those of the routed experts and of a shared one that runs apart.
    """
    hidden = router.hidden
    act_quant, *others = act_quants
    if act_quant is None or others or router.rule.identity_experts or hidden % 4:
        return PLAIN_WIRE
    row = RowFormat(router.routed_experts, hidden, groups=ceil_div(hidden, act_quant.group or hidden))
    return EightBitWire(router, act_quant, row, dtype) if 4 * row.words < hidden * dtype.itemsize else PLAIN_WIRE
