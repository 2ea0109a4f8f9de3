"""A trainer's tensors, whole and in buckets. A DTensor is gathered when its turn comes, by all the trainer's ranks."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from latentserve.errors import EngineError, RequestError
from latentserve.models.loading.checkpoint import STORED_AS, header_of
from latentserve.models.loading.names import by_usual_names
from latentserve.protocol import TensorSpec

Tensors = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
Bucket = dict[str, Tensor]
BUCKET_BYTES = 256 << 20
MOST_TENSORS = 2048  # of a message


def _is_dtensor(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and whoever has a DTensor has done so
    return module is not None and isinstance(tensor, module.DTensor)


def spec_of(name: Any, tensor: Any) -> TensorSpec:
    """Refuses what cannot be sent, whatever the model."""
    if not isinstance(name, str):
        raise RequestError(f"a tensor's name must be text, and one is a {type(name).__name__}", field="weights")
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) or _is_dtensor(tensor)
    if not is_plain or tensor.is_meta or tensor.layout != torch.strided:
        raise RequestError(f"{name} is not a tensor with all its values", field="weights")
    if tensor.dtype not in STORED_AS:
        raise RequestError(f"{name} is {tensor.dtype}, which no model holds", field="weights")
    return TensorSpec(name, STORED_AS[tensor.dtype], tuple(tensor.shape))


def whole_tensors(tensors: Tensors) -> Iterator[tuple[str, Any]]:
    tensor: Any
    for name, tensor in tensors.items() if isinstance(tensors, Mapping) else tensors:
        if _is_dtensor(tensor):
            tensor = tensor.detach().full_tensor()
            tensor = tensor if type(tensor) is Tensor else tensor.wait()
        yield name, tensor


def in_buckets(tensors: Iterable[tuple[str, Tensor]], most_bytes: int) -> Iterator[Bucket]:
    """A stack of experts that fits no bucket goes expert by expert. Any other such tensor is a bucket of its own."""
    bucket: Bucket = {}
    size = 0
    for given, whole in tensors:
        spec_of(given, whole)
        for name, tensor in _pieces(given, whole.detach(), most_bytes):
            if bucket and (size + tensor.nbytes > most_bytes or len(bucket) == MOST_TENSORS or name in bucket):
                yield bucket
                bucket, size = {}, 0
            bucket[name] = tensor
            size += tensor.nbytes
    if bucket:
        yield bucket


def _pieces(name: str, tensor: Tensor, most_bytes: int) -> list[tuple[str, Tensor]]:
    if tensor.nbytes <= most_bytes or tensor.dim() != 3:
        return [(name, tensor)]
    try:
        views = by_usual_names({name: header_of(tensor)})
    except EngineError as error:
        raise RequestError(str(error), field="weights") from None
    return [(piece, tensor[header.part]) for piece, header in views.items()]
