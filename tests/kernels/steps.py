"""A made-up step for kernels that look back over a row's tokens."""

import torch

from latentserve.kernels.history import History
from latentserve.kernels.rows import StepTokens

from .support import DEVICE, ints, normal


def step_of(runs, padding=2):
    """`runs` has (start, size) for the rows from 1 on. Every token's slot is its index plus one."""
    rows = [row for row, (_, size) in enumerate(runs, 1) for _ in range(size)] + [0] * padding
    positions = [start + offset for start, size in runs for offset in range(size)] + [0] * padding
    rows, positions = ints(rows), ints(positions)
    slots = ints(range(1, len(rows) + 1)) * (rows > 0)
    return StepTokens(
        ids=rows, rows=rows, positions=positions, slot_mapping=slots, seq_lens=(positions + 1) * (rows > 0)
    )


def history_of(runs, size, width, dtype=torch.float32, padding=2):
    """(History, each row's whole sequence). Rings hold NaN wherever they hold no predecessor of their run.

    As in an engine, the values and the rings are parts of wider tensors.
    """
    sequences = [normal(start + count, width, dtype=dtype) for start, count in runs]
    own = torch.cat(
        [*(each[start:] for each, (start, _) in zip(sequences, runs, strict=True)), normal(padding, width, dtype=dtype)]
    )
    slots = torch.full((1 + len(runs), size * width + 64), torch.nan, dtype=dtype, device=DEVICE)
    ring = slots[:, 32:-32].unflatten(1, (size, width))
    for row, (start, _) in enumerate(runs, 1):
        for position in range(max(0, start - size), start):
            ring[row, position % size] = sequences[row - 1][position]
    return History(own.repeat(1, 2)[:, width:], ring, step_of(runs, padding)), sequences


def cos_sin(positions, width):
    angles = normal(positions, width // 2, deviation=3)
    return torch.cat([angles.cos(), angles.sin()], dim=1)
