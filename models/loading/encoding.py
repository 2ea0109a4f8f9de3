"""A trainer's plain matrices for a quantised model: rounded to nearest as they arrive, into the tensors that it stores.

A matrix is quantised whole and then sliced, so the result is the same in every layout.
"""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from latentserve.errors import EngineError
from latentserve.kernels.act_quant import LIMITS, MIN_AMAX

from .checkpoint import DTYPES, Checkpoint, ListedTensors
from .formats.awq import SHIFTS
from .schemes import INT8, PLAIN_DTYPES, Awq, EightBit, Format, FourBit, TensorHeader
from .weights import Weights

CALIBRATED = re.compile(r".*\.input_scale")  # from activations, so an update may leave them as they are
SMALLEST_E4M3 = 2**-9


class Encoder(NamedTuple):
    parts: Callable[[Any], tuple[str, ...]]  # of a module in this format, the values first
    size: Callable[[tuple[int, ...], Any], tuple[int, ...]]  # (outputs, inputs), from the shape of the values
    encode: Callable[[Tensor, Any], tuple[Tensor, ...]]  # an fp32 matrix, into those parts


def _eight_bit(matrix: Tensor, fmt: EightBit) -> tuple[Tensor, Tensor]:
    n, k = matrix.shape
    height, width = {"block": fmt.block, "channel": (1, k), "tensor": (n, k)}[fmt.scaled_by]
    dtype = torch.int8 if fmt.dtype == INT8 else torch.float8_e4m3fn
    limit = LIMITS[dtype]
    blocks = F.pad(matrix, (0, -k % width, 0, -n % height)).unflatten(1, (-1, width)).unflatten(0, (-1, height))
    scales = blocks.abs().amax((1, 3)).clamp(min=MIN_AMAX.value) / matrix.new_full((), limit)
    if fmt.power_of_two:
        scales = scales.log2().ceil().exp2()
    values = (blocks / scales[:, None, :, None]).clamp(-limit, limit).flatten(2).flatten(0, 1)[:n, :k]
    return (values if dtype.is_floating_point else values.round()).to(dtype), scales


def _awq(matrix: Tensor, fmt: Awq) -> tuple[Tensor, Tensor, Tensor]:
    groups = matrix.T.unflatten(0, (-1, fmt.group))  # [groups, inputs, outputs]
    low, high = groups.amin(1).clamp(max=0), groups.amax(1).clamp(min=0)
    dtype = DTYPES[fmt.scale_dtype]
    scales = ((high - low) / matrix.new_full((), 15)).clamp(min=torch.finfo(dtype).tiny).to(dtype)
    zeros = (-low / scales).round().clamp(0, 15)
    values = ((groups / scales[:, None]).round() + zeros[:, None]).clamp(0, 15).flatten(0, 1)

    def pack(nibbles: Tensor) -> Tensor:
        eights = nibbles.int().unflatten(1, (-1, 8)).unbind(2)
        return functools.reduce(torch.bitwise_or, (each << shift for each, shift in zip(eights, SHIFTS, strict=True)))

    return pack(values), pack(zeros), scales


def _e2m1(scaled: Tensor) -> Tensor:
    """The nibbles of the nearest FP4 values, ties to even. Their spacing is 0.5 up to 2, then 1 up to 4, then 2."""
    size = scaled.abs().clamp(max=6)
    steps = torch.where(size < 2, 2 * size, torch.where(size < 4, size + 2, size / 2 + 4))
    return steps.round() + 8 * (scaled < 0)


def _four_bit(matrix: Tensor, fmt: FourBit) -> tuple[Tensor, ...]:
    groups = matrix.unflatten(1, (-1, fmt.group))
    peaks = groups.abs().amax(2).clamp(min=MIN_AMAX.value)
    of_matrix: tuple[Tensor, ...] = ()
    if fmt.kind == "int4":  # as compressed-tensors scales them
        dtype = DTYPES[fmt.scale_dtype]
        scales = (peaks / matrix.new_full((), 7.5)).clamp(min=torch.finfo(dtype).tiny).to(dtype)
        nibbles = (groups / scales.float()[..., None]).round().clamp(-8, 7) + 8
    elif fmt.kind == "mxfp4":  # rounded up, so that nothing is clipped
        exponents = (peaks / 6).log2().ceil()
        scales = (exponents + 127).to(torch.uint8).view(DTYPES[fmt.scale_dtype])
        nibbles = _e2m1(groups / exponents.exp2()[..., None])
    else:
        whole = peaks.max() / (6 * LIMITS[torch.float8_e4m3fn])
        scales = (peaks / 6 / whole).clamp(min=SMALLEST_E4M3).to(torch.float8_e4m3fn)
        nibbles = _e2m1(groups / (scales.float() * whole)[..., None])
        of_matrix = (whole if fmt.matrix_scale_name == "weight_scale_2" else 1 / whole,)
    low, high = nibbles.to(torch.uint8).reshape(len(matrix), -1, 2).unbind(2)
    return (low | high << 4).contiguous().view(DTYPES[fmt.values_dtype]), scales, *of_matrix


ENCODERS: dict[type[Format], Encoder] = {
    EightBit: Encoder(lambda fmt: ("weight", fmt.scale_name), lambda shape, _: shape, _eight_bit),
    Awq: Encoder(lambda _: ("qweight", "qzeros", "scales"), lambda shape, _: (shape[1] * 8, shape[0]), _awq),
    FourBit: Encoder(
        lambda fmt: tuple(filter(None, (fmt.values_name, fmt.scale_name, fmt.matrix_scale_name))),
        lambda shape, fmt: (shape[0], shape[1] * 2 * DTYPES[fmt.values_dtype].itemsize),
        _four_bit,
    ),
}


def as_the_model_stores(source: Checkpoint, weights: Weights) -> Checkpoint:
    """`source`, with the quantised tensors in place of each plain matrix that the model holds quantised."""
    headers = dict(source.headers)
    made_from: dict[str, tuple[str, int]] = {}  # the matrix, and which of its parts
    for name, header in source.headers.items():
        if header.dtype in weights.dtypes.get(name, ()) or header.dtype not in PLAIN_DTYPES or name[-7:] != ".weight":
            continue
        fmt = weights.quantization.format_of(name)
        encoder = ENCODERS.get(type(fmt))
        parts = [name.removesuffix("weight") + part for part in encoder.parts(fmt)] if encoder else []
        if not encoder or not all(part in weights.shapes for part in parts):
            continue  # the check says what is wrong with it
        if header.shape != (size := encoder.size(weights.shapes[parts[0]], fmt)):
            raise EngineError(
                f"{header.file}: {name} has shape {list(header.shape)}, but config.json calls for {list(size)}"
            )
        del headers[name]
        for index, part in enumerate(parts):
            if part in headers:
                raise EngineError(f"{header.file}: {name} is {header.dtype}, so it must come without {part}")
            headers[part] = TensorHeader(weights.dtypes[part][0], weights.shapes[part], header.file)
            made_from[part] = name, index
    if not made_from:
        return source
    source.check_stacks(weights)

    @functools.lru_cache(1)  # a matrix's parts are read one after another
    def encoded(name: str) -> tuple[Tensor, ...]:
        fmt = weights.quantization.format_of(name)
        return ENCODERS[type(fmt)].encode(source.tensor(name).to(weights.device).float(), fmt)

    def fetch(part: str) -> Tensor:
        if part not in made_from:
            return source.tensor(part)
        name, index = made_from[part]
        return encoded(name)[index].reshape(weights.shapes[part])

    plain = {name: TensorHeader(header.dtype, header.shape, header.file) for name, header in headers.items()}
    return ListedTensors(plain, fetch, source.origin)
