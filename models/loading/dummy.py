"""`--load-format dummy`: seeded random weights in the config's format, made on the device.

Each stored tensor is drawn whole, from a seed that its name gives, and then sliced as a file's would be. So every
layout runs the same model, and the ranks agree on what they replicate.
"""

import functools
import zlib
from collections.abc import Callable

import torch
from torch import Tensor

from .checkpoint import STORED_AS
from .weights import Typical, Weights

DTYPES = {name: dtype for dtype, name in STORED_AS.items()}


def _typical(name: str, shape: tuple[int, ...]) -> Typical:
    """A matrix keeps its input's size. A bias is zero, so that a router favours no expert."""
    if len(shape) > 1:
        return Typical(std=shape[-1] ** -0.5)
    return Typical(mean=0 if name.endswith("bias") else 1)


def dummy_tensor(weights: Weights, name: str, device: torch.device) -> Tensor:
    """As a checkpoint would store it."""
    shape = weights.shapes[name]
    dtype = DTYPES[weights.dtypes[name][0]]
    typical = weights.typical.get(name) or _typical(name, shape)
    if not typical.std and not typical.random_bits and not typical.below:
        return torch.full(shape, typical.mean, dtype=dtype, device=device)
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    if typical.below:
        return torch.randint(typical.below, shape, generator=generator, dtype=dtype, device=device)
    if typical.random_bits:
        words = torch.empty(shape, dtype=dtype, device=device)
        return words.view(torch.uint8).random_(generator=generator).view(dtype)
    values = torch.empty(shape, dtype=torch.bfloat16, device=device)
    return values.normal_(typical.mean, typical.std, generator=generator).to(dtype)


def load_dummy(weights: Weights, on_progress: Callable[[float], None]) -> None:
    @functools.lru_cache(1)  # the copies from one tensor are mostly neighbours
    def stored(name: str) -> Tensor:
        return dummy_tensor(weights, name, weights.device)

    for done, (name, part, target, convert) in enumerate(weights.copies, 1):
        source = stored(name)[part]
        target.copy_(convert(source) if convert else source)
        on_progress(done / len(weights.copies))
    for derive in weights.after_load:
        derive()
