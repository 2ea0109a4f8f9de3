"""How a `quantization_config` spells the weight formats: a class for each `quant_method`."""

import fnmatch
import re
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import msgspec

from .schemes import (
    DEEPSEEK_FP4,
    FP8,
    INT8,
    MODELOPT_NVFP4,
    PACKED_MXFP4,
    PACKED_NVFP4,
    Activations,
    Awq,
    EightBit,
    Format,
    FourBit,
    Group,
)

ROUTED_EXPERTS = r"re:.*\.experts\.\d+\."
SUPPORTED = "weights can be FP8 (e4m3), symmetric INT8 or INT4, MXFP4, NVFP4 or 4-bit AWQ"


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
    expert_dtype: Literal["fp8", "fp4"] | None = None
    fmt: Literal["e4m3"] = "e4m3"
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    weight_block_size: tuple[Group, Group] | None = None
    scale_fmt: Literal["ue8m0", "float"] | None = None

    def rules(self) -> list[Rule]:
        experts = [Rule(DEEPSEEK_FP4, (ROUTED_EXPERTS,))] if self.expert_dtype == "fp4" else []
        return [*experts, Rule(self._format())]

    def _format(self) -> EightBit:
        dtype = FP8 if self.quant_method == "fp8" else INT8
        static = self.activation_scheme == "static"
        if block := self.weight_block_size:
            fmt = EightBit(dtype, "block", "static" if static else "group", block=block)
            return replace(fmt, power_of_two=self.scale_fmt == "ue8m0", scale_name="weight_scale_inv")
        if dtype == INT8:
            raise ValueError(f"{self.quant_method} needs a weight_block_size")
        return EightBit(dtype, "tensor", "static" if static else "token")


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

    num_bits: Literal[4, 8] = 8
    type: Literal["float", "int"] = "int"
    symmetric: Literal[True] = True
    dynamic: bool | Literal["local"] = False
    strategy: Literal["tensor", "channel", "block", "token", "group", "tensor_group"] = "tensor"
    block_structure: tuple[Group, Group] | None = None
    group_size: int | None = None
    actorder: Literal["weight", "static", False] | None = None  # "group" reorders the inputs


Packing = Literal[
    "float-quantized", "int-quantized", "naive-quantized", "mixed-precision",
    "pack-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized",
]  # fmt: skip


class _ConfigGroup(msgspec.Struct):
    weights: _Scheme
    input_activations: _Scheme | None = None
    output_activations: None = None
    targets: tuple[str, ...] = ("Linear",)
    format: Packing | None = None

    def rule(self, packing: Packing | None) -> Rule:
        packing = self.format or packing
        bits = self.weights.num_bits
        if packing and packing != "mixed-precision" and packing.endswith("pack-quantized") != (bits == 4):
            raise ValueError(f"compressed-tensors' {packing} with num_bits {bits} is not supported; {SUPPORTED}")
        return Rule(self._four_bits() if bits == 4 else self._eight_bits(), self.targets)

    def _four_bits(self) -> FourBit:
        """Activations stay in 16 bits, whatever the config says of them."""
        match self.weights.type, self.weights.strategy, self.weights.group_size:
            case "int", "group", 16 | 32 | 64 | 128 as group:
                return FourBit(kind="int4", group=group, values_dtype="I32", scale_dtype="BF16")
            case "float", "group", 32:
                return PACKED_MXFP4
            case "float", "tensor_group", 16:
                return PACKED_NVFP4
        raise ValueError(
            f"compressed-tensors with {self.weights.type} weights of num_bits 4, strategy {self.weights.strategy} and "
            f"group_size {self.weights.group_size} is not supported: INT4 needs groups of 16 to 128"
        )

    def _eight_bits(self) -> EightBit:
        strategy = self.weights.strategy
        block = self.weights.block_structure
        if strategy not in ("tensor", "channel", "block") or (strategy == "block") != bool(block):
            raise ValueError(
                f"compressed-tensors with 8-bit weights of strategy {strategy} and block_structure {block} "
                "is not supported"
            )
        dtype = FP8 if self.weights.type == "float" else INT8
        block = block or (128, 128)
        return EightBit(dtype, strategy, self._activations(block[1]), block=block)

    def _activations(self, group: int) -> Activations:
        if (inputs := self.input_activations) is None:
            return None
        if inputs.type == self.weights.type and inputs.num_bits == 8:
            match inputs.strategy, inputs.dynamic:
                case "tensor", False:
                    return "static"
                case "tensor" | "token", True:  # a scale for a whole step would tie requests to each other
                    return "token"
                case "group", True if inputs.group_size == group:
                    return "group"
        raise ValueError(f"these input_activations are not supported: {msgspec.json.encode(inputs).decode()}")


class _CompressedTensors(Method, kw_only=True):
    format: Packing | None = None
    config_groups: dict[str, _ConfigGroup]
    transform_config: dict[str, Any] | None = None

    def rules(self) -> list[Rule]:
        if self.transform_config:  # the weights are rotated, and activations would have to be
            raise ValueError("a transform_config is not supported")
        return [group.rule(self.format) for group in self.config_groups.values()]


MODELOPT_ALGOS: dict[str, Format] = {
    "NVFP4": MODELOPT_NVFP4,
    "W4A16_NVFP4": MODELOPT_NVFP4,
    "FP8": EightBit(FP8, "tensor", "static"),
    "FP8_PER_CHANNEL_PER_TOKEN": EightBit(FP8, "channel", "token"),
}


class _Algo(msgspec.Struct):
    quant_algo: str | None = None  # None: only the cache is quantised
    group_size: int | None = None

    def format(self) -> Format | None:
        if not self.quant_algo:
            return None
        fmt = MODELOPT_ALGOS.get(self.quant_algo.upper())
        if fmt is None:
            known = ", ".join(MODELOPT_ALGOS)
            raise ValueError(f"ModelOpt's format {self.quant_algo} is not supported; these are: {known}")
        if isinstance(fmt, FourBit) and self.group_size not in (None, fmt.group):
            raise ValueError(f"ModelOpt's {self.quant_algo} with group_size {self.group_size} is not supported")
        return fmt


class _ModelOpt(Method, kw_only=True):
    quant_algo: str | None = None
    group_size: int | None = None
    exclude_modules: list[str] | None = None
    quantized_layers: dict[str, _Algo] = {}

    def rules(self) -> list[Rule]:
        if self.quant_algo != "MIXED_PRECISION":
            fmt = _Algo(self.quant_algo, self.group_size).format()
            return [Rule(fmt)] if fmt else []
        targets: dict[Format | None, set[str]] = {}
        for module, algo in self.quantized_layers.items():  # a layer's experts must agree, so one name serves them
            targets.setdefault(algo.format(), set()).add(re.sub(r"(?<=\.experts)\..*", "", module))
        return [Rule(fmt, tuple(sorted(modules))) for fmt, modules in targets.items() if fmt]

    def skipped(self) -> list[str]:
        """They are names or globs."""
        patterns = [*super().skipped(), *(self.exclude_modules or ())]
        globs = "|".join(fnmatch.translate(pattern) for pattern in patterns if "*" in pattern)
        return [pattern for pattern in patterns if "*" not in pattern] + ([f"re:{globs}"] if globs else [])


METHODS: dict[str, type[Method]] = {
    "fp8": _BlockOrTensor,
    "blockwise_int8": _BlockOrTensor,
    "w8a8_fp8": _Channel,
    "w8a8_int8": _Channel,
    "compressed-tensors": _CompressedTensors,
    "awq": _Awq,
    "awq_marlin": _Awq,  # the name of a kernel that reads the same tensors
    "modelopt": _ModelOpt,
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
        raise ValueError(f"{name} with {key} {value} is not supported; {SUPPORTED}") from None
