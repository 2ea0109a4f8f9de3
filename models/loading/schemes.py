"""The weight formats: how a module's tensors show each, and how a `quantization_config` spells it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import msgspec

FP8, INT8 = "F8_E4M3", "I8"  # as safetensors spells them
SCALARS = ((), (1,), (1, 1))  # the shapes of a lone scale
Group = Literal[16, 32, 64, 128]
Activations = Literal["group", "token", "static"] | None  # None leaves them in 16 bits


class TensorHeader(NamedTuple):
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    file: str = ""
    # Of a view: the tensor that it is part of, by its name in the file, and which part.
    stored: str = ""
    part: tuple[int | slice, ...] = ()


@dataclass(frozen=True)
class Format:
    """How one linear module is stored. Each subclass has a row in `formats.LOADERS`."""

    @property
    def input_block(self) -> int:
        """The input columns that a rank should get together; 0 if any split is as good."""
        return 0

    @classmethod
    def detect(cls, module: str, headers: Mapping[str, TensorHeader], stated: "Format | None") -> "Format | None":
        """The module's format, if its tensors are of this kind. `stated` is what the config says of it."""
        raise NotImplementedError


@dataclass(frozen=True)
class Plain(Format):
    """Not quantised: any module that no other format claims."""


@dataclass(frozen=True)
class EightBit(Format):
    dtype: str
    scaled_by: Literal["block", "channel", "tensor"]
    activations: Activations
    block: tuple[int, int] = (128, 128)
    power_of_two: bool = False  # of the activations' scales (UE8M0)
    scale_name: str = "weight_scale"
    at_load: bool = False  # stored in 16 bits, and quantised as it is read

    @property
    def input_block(self) -> int:
        return self.block[1] if self.scaled_by == "block" or self.activations == "group" else 0

    @classmethod
    def detect(cls, module: str, headers: Mapping[str, TensorHeader], stated: Format | None) -> Format | None:
        weight = headers.get(f"{module}.weight")
        if weight is None or weight.dtype not in (FP8, INT8):
            return None
        if not isinstance(stated, EightBit):
            stated = EightBit(weight.dtype, "channel", "static" if f"{module}.input_scale" in headers else "token")
        scale = headers.get(f"{module}.weight_scale")
        if scale is None:
            return stated
        if stated.scaled_by == "block":
            return replace(stated, scale_name="weight_scale")
        if scale.shape in SCALARS:
            return replace(stated, scaled_by="tensor")
        return replace(stated, scaled_by="channel") if scale.shape[:1] == weight.shape[:1] else stated


@dataclass(frozen=True)
class Awq(Format):
    group: int

    @property
    def input_block(self) -> int:
        return self.group

    @classmethod
    def detect(cls, module: str, headers: Mapping[str, TensorHeader], stated: Format | None) -> Format | None:
        return stated if isinstance(stated, Awq) and f"{module}.weight" not in headers else None


QUANTIZED_FORMATS: tuple[type[Format], ...] = (EightBit, Awq)  # the first that detects its tensors has the module
PLAIN = Plain()
FP8_AT_LOAD = EightBit(FP8, "block", "group", at_load=True)


class Rule(NamedTuple):
    format: Format
    targets: tuple[str, ...] = ("Linear",)  # module names, `re:` patterns, or all linear layers


class Method(msgspec.Struct, kw_only=True):
    quant_method: str
    ignore: list[str] | None = None
    ignored_layers: list[str] | None = None
    modules_to_not_convert: list[str] | None = None

    def rules(self) -> list[Rule]:
        raise NotImplementedError

    def skipped(self) -> list[str]:
        return [*(self.ignore or ()), *(self.ignored_layers or ()), *(self.modules_to_not_convert or ())]


class _BlockOrTensor(Method):
    fmt: Literal["e4m3"] = "e4m3"
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    weight_block_size: tuple[Group, Group] | None = None
    scale_fmt: Literal["ue8m0", "float"] | None = None

    def rules(self) -> list[Rule]:
        dtype = FP8 if self.quant_method == "fp8" else INT8
        static = self.activation_scheme == "static"
        if block := self.weight_block_size:
            fmt = EightBit(dtype, "block", "static" if static else "group", block=block)
            return [Rule(replace(fmt, power_of_two=self.scale_fmt == "ue8m0", scale_name="weight_scale_inv"))]
        if dtype == INT8:
            raise ValueError(f"{self.quant_method} needs a weight_block_size")
        return [Rule(EightBit(dtype, "tensor", "static" if static else "token"))]


class _Channel(Method):
    def rules(self) -> list[Rule]:
        return [Rule(EightBit(FP8 if self.quant_method == "w8a8_fp8" else INT8, "channel", "token"))]


class _Awq(Method, kw_only=True):
    bits: Literal[4] = 4
    group_size: Group
    zero_point: Literal[True] = True
    version: Literal["gemm", "GEMM"] = "gemm"
    backend: Literal["autoawq", "auto"] | None = None  # llm-awq packs otherwise

    def rules(self) -> list[Rule]:
        return [Rule(Awq(self.group_size))]

    def skipped(self) -> list[str]:
        return [f"re:.*{re.escape(part)}" for part in super().skipped()]  # any substring of a name


class _Scheme(msgspec.Struct):
    """How compressed-tensors describes weights or activations."""

    num_bits: Literal[8] = 8
    type: Literal["float", "int"] = "int"
    symmetric: Literal[True] = True
    dynamic: bool = False
    strategy: Literal["tensor", "channel", "block", "token", "group"] = "tensor"
    block_structure: tuple[Group, Group] | None = None
    group_size: int | None = None


class _ConfigGroup(msgspec.Struct):
    weights: _Scheme
    input_activations: _Scheme | None = None
    output_activations: None = None
    targets: tuple[str, ...] = ("Linear",)

    def rule(self) -> Rule:
        strategy = self.weights.strategy
        block = self.weights.block_structure
        if strategy == "token" or strategy == "group" or (strategy == "block") != bool(block):
            raise ValueError(f"weights with strategy {strategy} and block_structure {block} are not supported")
        dtype = FP8 if self.weights.type == "float" else INT8
        block = block or (128, 128)
        return Rule(EightBit(dtype, strategy, self._activations(block[1]), block=block), self.targets)

    def _activations(self, group: int) -> Activations:
        if (inputs := self.input_activations) is None:
            return None
        if inputs.type == self.weights.type:
            match inputs.strategy, inputs.dynamic:
                case "tensor", False:
                    return "static"
                case "tensor" | "token", True:  # a scale for a whole step would tie requests to each other
                    return "token"
                case "group", True if inputs.group_size == group:
                    return "group"
        raise ValueError(f"these input_activations are not supported: {msgspec.json.encode(inputs).decode()}")


class _CompressedTensors(Method, kw_only=True):
    format: Literal["float-quantized", "int-quantized", "naive-quantized", "mixed-precision"] | None = None
    config_groups: dict[str, _ConfigGroup]
    transform_config: dict[str, Any] | None = None

    def rules(self) -> list[Rule]:
        if self.transform_config:  # the weights are rotated, and activations would have to be
            raise ValueError("a transform_config is not supported")
        return [group.rule() for group in self.config_groups.values()]


METHODS: dict[str, type[Method]] = {
    "fp8": _BlockOrTensor,
    "blockwise_int8": _BlockOrTensor,
    "w8a8_fp8": _Channel,
    "w8a8_int8": _Channel,
    "compressed-tensors": _CompressedTensors,
    "awq": _Awq,
    "awq_marlin": _Awq,  # the name of a kernel that reads the same tensors
}


def parse_method(config: object) -> Method:
    """Raises ValueError for what is malformed or unsupported."""
    stated = msgspec.convert(config, dict[str, Any])
    name = stated.get("quant_method")
    if not isinstance(name, str) or name.lower() not in METHODS:
        what = f"the format {name!r}" if name else "a format without a quant_method"
        if algo := stated.get("quant_algo"):
            what += f" ({algo})"
        raise ValueError(f"{what} is not supported; these are: {', '.join(METHODS)}")
    try:
        return msgspec.convert(stated | {"quant_method": name.lower()}, METHODS[name.lower()])
    except msgspec.ValidationError as error:
        if not (found := re.fullmatch(r"Invalid enum value (.*) - at `\$\.(.*)`", str(error))):
            raise ValueError(f"this kind of {name} is not supported: {error}") from None
        value, key = found[1], re.sub(r"^config_groups\[...\]\.|\[\d\]$", "", found[2])
        raise ValueError(
            f"{name} with {key} {value} is not supported; weights can be FP8 (e4m3), symmetric INT8, or 4-bit AWQ"
        ) from None
