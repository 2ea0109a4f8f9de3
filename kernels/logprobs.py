"""From fp32 logits [rows, vocab] to logprobs. A row's result does not depend on the other rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from .backend import Pointer, await_inputs, block_for, by_device, launch


def logsumexp_torch(logits: Tensor) -> Tensor:
    return logits.logsumexp(1)


@triton.jit
def _logsumexp(logits: Pointer, out: Pointer, VOCAB: constexpr, BLOCK: constexpr, PDL: constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    peak, mass = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    await_inputs(PDL)
    for first in range(0, VOCAB, BLOCK):
        token = first + tl.arange(0, BLOCK)
        logit = tl.load(logits + row * VOCAB + token, token < VOCAB, -float("inf"))
        new_peak = tl.maximum(peak, logit)
        mass = mass * tl.exp(peak - new_peak) + tl.exp(logit - new_peak)
        peak = new_peak
    top = tl.max(peak)
    tl.store(out + row, top + tl.log(tl.sum(mass * tl.exp(peak - top))))


def logsumexp_triton(logits: Tensor) -> Tensor:
    rows, vocab = logits.shape
    out = logits.new_empty(rows)
    launch(_logsumexp, (rows,), logits, out, VOCAB=vocab, BLOCK=min(8192, block_for(vocab)), num_warps=16)
    return out


def top_tokens(logits: Tensor, count: int, batch_invariant: bool = False) -> tuple[Tensor, Tensor]:
    """(logits, ids), best first."""
    if batch_invariant:  # topk breaks ties by an algorithm that it picks from the number of rows
        values, ids = torch.sort(logits, descending=True, stable=True)
        return values[:, :count], ids[:, :count]
    values, ids = logits.topk(count)
    return values, ids


logsumexp = by_device(logsumexp_triton, logsumexp_torch)
