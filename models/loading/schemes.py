"""The weight formats, and how a module's tensors show each."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

FP8, INT8, E8M0 = "F8_E4M3", "I8", "F8_E8M0"  # as safetensors spells them
PLAIN_DTYPES = ("BF16", "F16", "F32", "F64")
SCALE_NAMES = ("weight_scale", "weight_scale_inv", "scale")  # all are multiplied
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
        """The module's format, if its tensors are of this kind. `stated` is the config's word, of this kind."""
        raise NotImplementedError


def _find_scale(module: str, headers: Mapping[str, TensorHeader]) -> tuple[str, TensorHeader | None]:
    name = next((name for name in SCALE_NAMES if f"{module}.{name}" in headers), SCALE_NAMES[0])
    return name, headers.get(f"{module}.{name}")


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
        scale_name, scale = _find_scale(module, headers)
        if not isinstance(stated, EightBit):
            stated = EightBit(weight.dtype, "channel", "static" if f"{module}.input_scale" in headers else "token")
            if scale_name != stated.scale_name:  # it may be of blocks, whose size only a config tells
                return stated
        if scale is None:
            return stated
        stated = replace(stated, scale_name=scale_name)
        if stated.scaled_by == "block":
            return stated
        if scale.shape in SCALARS:
            return replace(stated, scaled_by="tensor")
        return replace(stated, scaled_by="channel") if scale.shape[:1] == weight.shape[:1] else stated


@dataclass(frozen=True)
class Awq(Format):
    group: int
    scale_dtype: str = "F16"

    @property
    def input_block(self) -> int:
        return self.group

    @classmethod
    def detect(cls, module: str, headers: Mapping[str, TensorHeader], stated: Format | None) -> Format | None:
        if not isinstance(stated, Awq) or f"{module}.weight" in headers:
            return None
        scales = headers.get(f"{module}.scales")
        return replace(stated, scale_dtype=scales.dtype) if scales and scales.dtype in PLAIN_DTYPES[:3] else stated


@dataclass(frozen=True, kw_only=True)
class FourBit(Format):
    """[outputs, inputs], with the lower input in the lower bits, and a scale for each group of inputs."""

    kind: Literal["int4", "mxfp4", "nvfp4"]
    group: int
    values_name: str = "weight_packed"
    values_dtype: str = "U8"
    scale_name: str = "weight_scale"
    scale_dtype: str
    matrix_scale_name: Literal["weight_scale_2", "weight_global_scale"] | None = None  # the second one divides

    @property
    def input_block(self) -> int:
        return self.group

    @classmethod
    def detect(cls, module: str, headers: Mapping[str, TensorHeader], stated: Format | None) -> Format | None:
        weight = headers.get(f"{module}.weight")
        scale_name, scale = _find_scale(module, headers)
        if weight and weight.dtype == "U8":
            return MODELOPT_NVFP4
        if weight and weight.dtype == INT8 and scale and scale.dtype == E8M0:  # its config need not say so
            return replace(DEEPSEEK_FP4, scale_name=scale_name)
        if not isinstance(stated, FourBit) or (weight and weight.dtype != stated.values_dtype):
            return None
        if not weight and not scale and f"{module}.weight_packed" not in headers:
            return None
        if stated.kind == "int4" and scale and scale.dtype in PLAIN_DTYPES[:3]:
            return replace(stated, scale_dtype=scale.dtype)
        return stated


PACKED_MXFP4 = FourBit(kind="mxfp4", group=32, scale_dtype="U8")
PACKED_NVFP4 = FourBit(kind="nvfp4", group=16, scale_dtype=FP8, matrix_scale_name="weight_global_scale")
DEEPSEEK_FP4 = replace(PACKED_MXFP4, values_name="weight", values_dtype=INT8, scale_name="scale", scale_dtype=E8M0)
MODELOPT_NVFP4 = replace(PACKED_NVFP4, values_name="weight", matrix_scale_name="weight_scale_2")

# The first that detects its tensors has the module.
QUANTIZED_FORMATS: tuple[type[Format], ...] = (FourBit, EightBit, Awq)
PLAIN = Plain()
FP8_AT_LOAD = EightBit(FP8, "block", "group", at_load=True)
