"""Safetensors files: checks them against a model by their headers, then loads one rank's slices."""

import contextlib
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from latentserve.errors import EngineError

from .files import read_json
from .names import by_usual_names, usual_name
from .reading import Piece, Read, converted, copy_all, pieces_of, read_header, reads_of
from .schemes import TensorHeader
from .weights import Copy, Weights

INDEX = "model.safetensors.index.json"
CACHE_SCALES = re.compile(r".*\.(k|v|kv)_scale")  # calibrated for an FP8 cache; ours scales each token itself
STORED_AS = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3", torch.float8_e8m0fnu: "F8_E8M0",
    torch.int64: "I64", torch.int32: "I32", torch.int8: "I8", torch.uint8: "U8",
}  # fmt: skip
DTYPES = {name: dtype for dtype, name in STORED_AS.items()}
Stamps = dict[str, tuple[int, int, int]]


def checkpoint_stamps(folder: Path) -> Stamps:
    """The size and times of each file that a worker reads. Writing to a file changes them, as does replacing it."""
    stamps = {}
    for path in [folder / "config.json", *folder.glob("*.safetensors"), *folder.glob("*.safetensors.index.json")]:
        with contextlib.suppress(OSError):
            status = path.stat()
            stamps[path.name] = status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return stamps


def some_of(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        if name := _first_cut_tensor(path):
            raise EngineError(f"{path} is cut short: it ends before the end of {name}") from None
        raise EngineError(f"{path} is missing, cut short or damaged: {error}") from None


def _first_cut_tensor(path: Path) -> str | None:
    """None unless the header is whole and promises more bytes than follow it."""
    try:
        with path.open("rb") as file:
            entries, data = read_header(file)
        size = path.stat().st_size - data
        ends = ((entry["data_offsets"][1], name) for name, entry in entries.items())
        return min(end for end in ends if end[0] > size)[1]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


class Checkpoint:
    """`stored_headers` has the tensors as the files name them, and `headers` as the families do."""

    def __init__(self, folder: Path) -> None:
        index = read_json(folder / INDEX).get("weight_map", {})
        if not isinstance(index, dict) or not all(isinstance(file, str) for file in index.values()):
            raise EngineError(f"{folder / INDEX}: weight_map must map tensor names to file names")
        files = sorted(set(index.values())) or sorted(path.name for path in folder.glob("*.safetensors"))
        if not files:
            raise EngineError(f"{folder} has no .safetensors file")
        self._files: dict[str, Any] = {file: _open(folder / file) for file in files}
        stored: dict[str, TensorHeader] = {}
        for file, handle in self._files.items():
            for name in handle.keys():  # noqa: SIM118 (not a dict)
                if name in stored and not index:
                    raise EngineError(f"{folder}: {name} is in both {stored[name].file} and {file}")
                if index.get(name, file) == file:
                    tensor = handle.get_slice(name)
                    stored[name] = TensorHeader(tensor.get_dtype(), tuple(tensor.get_shape()), file)
        self._list(str(folder), stored, index)

    def _list(self, origin: str, stored: dict[str, TensorHeader], index: dict[str, str]) -> None:
        self.origin = origin
        self._index = index
        self.stored_headers = stored
        self.headers = by_usual_names(stored)

    def check(self, weights: Weights, partial: bool = False) -> None:
        """A `partial` checkpoint may lack tensors."""
        present = {name: header for name, header in self.headers.items() if name in weights.shapes}
        for name, header in present.items():  # first: a wrong type makes other tensors seem missing
            if header.dtype not in weights.dtypes[name]:
                usable = ", ".join(weights.dtypes[name])
                raise EngineError(f"{self._located(name)} is {header.dtype}, and only {usable} can be used there")
        self.check_stacks(weights)
        if not partial:
            self.require(weights.shapes)
        for name, header in present.items():
            if header.shape != (wanted := weights.shapes[name]):
                raise EngineError(
                    f"{self._located(name)} has shape {list(header.shape)}, but config.json calls for {list(wanted)}"
                )
        unused = (name for name in self.headers if name not in present)
        ignored = CACHE_SCALES, *weights.ignored
        if unexpected := [name for name in unused if not any(rule.fullmatch(name) for rule in ignored)]:
            raise EngineError(f"{self.origin} has tensors that the model does not use: {self._some(unexpected)}")

    def check_stacks(self, weights: Weights) -> None:
        """Refuses a stack with too few experts, such as one rank's shard: its experts may not be the first."""
        for name, header in self.headers.items():
            if header.part and isinstance(expert := header.part[0], int):
                following = name.replace(f".experts.{expert}.", f".experts.{expert + 1}.")
                if following not in self.headers and following in weights.shapes:
                    raise EngineError(
                        f"{header.file}: {header.stored} has {expert + 1} experts, and config.json calls for more"
                    )

    def require(self, names: Iterable[str]) -> None:
        if missing := [name for name in names if name not in self.headers]:
            raise EngineError(f"{self.origin} lacks tensors that its config.json calls for: {self._some(missing)}")

    def tensor(self, name: str) -> Tensor:
        header = self.headers[name]
        return self._stored_tensor(header.stored or name)[header.part]

    def _stored_tensor(self, name: str) -> Tensor:
        return self._files[self.stored_headers[name].file].get_tensor(name)

    def _spelled(self, name: str) -> str:
        header = self.headers.get(name)
        return (
            name if not header or not header.stored else f"{name} of {header.stored}" if header.part else header.stored
        )

    def _located(self, name: str) -> str:
        return f"{self.headers[name].file}: {self._spelled(name)}"

    def _some(self, names: list[str]) -> str:
        """The first few, each with the file that holds it or, by the index, should."""
        files = {usual_name(name): file for name, file in self._index.items()}
        files |= {name: header.file for name, header in self.headers.items()}
        return some_of([f"{self._spelled(name)} ({files[name]})" if name in files else name for name in names])

    def load(self, weights: Weights, threads: int, on_progress: Callable[[float], None]) -> None:
        self.write([copy for copy in weights.copies if copy.name in self.headers], threads, on_progress)
        for derive in weights.after_load:
            derive()

    def write(self, copies: list[Copy], threads: int, on_progress: Callable[[float], None] = lambda _: None) -> None:
        by_file = defaultdict[str, list[Copy]](list)
        for copy in copies:
            if copy.target.numel():
                by_file[self.headers[copy.name].file].append(copy)
        total = max(1, sum(copy.target.nbytes for copy in copies))
        with contextlib.ExitStack() as opened:
            reads = []
            for name in sorted(by_file):
                reads += self._reads(opened.enter_context(Path(self.origin, name).open("rb")), by_file[name])
            for done in itertools.accumulate(copy_all(reads, threads)):
                on_progress(done / total)

    def _reads(self, file: BinaryIO, copies: list[Copy]) -> list[Read]:
        entries, data = read_header(file)
        pieces: list[Piece] = []
        for copy in copies:
            header = self.headers[copy.name]
            entry = entries[header.stored or copy.name]
            start = data + entry["data_offsets"][0]
            pieces += pieces_of(copy, header.part, DTYPES[entry["dtype"]], entry["shape"], start)
        return reads_of(file, pieces)


class ListedTensors(Checkpoint):
    """Tensors that are in no file. `fetch` gives one by its name; without it they can only be checked."""

    def __init__(
        self, headers: dict[str, TensorHeader], fetch: Callable[[str], Tensor] | None, origin: str = "the call"
    ) -> None:
        self._fetch = fetch and functools.lru_cache(1)(fetch)  # the parts of a stack are read one after another
        self._list(origin, headers, {})

    def _stored_tensor(self, name: str) -> Tensor:
        assert self._fetch
        return self._fetch(name)

    def write(self, copies: list[Copy], threads: int, on_progress: Callable[[float], None] = lambda _: None) -> None:
        """In order, on this thread."""
        for copy in copies:
            copy.target.copy_(converted(self.tensor(copy.name)[copy.part], copy.convert, copy.target.device))


class NamedTensors(ListedTensors):
    """Whole tensors in memory, on any device."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__({name: header_of(tensor) for name, tensor in tensors.items()}, tensors.__getitem__)


def header_of(tensor: Tensor) -> TensorHeader:
    return TensorHeader(STORED_AS[tensor.dtype], tuple(tensor.shape), "given")
