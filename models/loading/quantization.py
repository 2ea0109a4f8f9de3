"""Which format each linear module is stored in.

The tensors that are there decide, because configs often leave out their skip lists. The config adds
what tensors cannot say: block sizes, and how activations are quantised.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import torch

from latentserve.errors import EngineError

from .files import read_config_json, read_json
from .schemes import FP8, FP8_AT_LOAD, INT8, METHODS, PLAIN, QUANTIZED_FORMATS, Format, Rule, TensorHeader, parse_method

PLAIN_DTYPES = ("BF16", "F16", "F32", "F64")
PLAIN_FP8_ALGOS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")  # ModelOpt's formats whose tensors say all that is needed
# Tools that state their format beside config.json, and the key that only such a file has.
SIDE_FILES = {"quantize_config.json": ("bits", "GPTQ"), "quant_config.json": ("w_bit", "AWQ")}


def _matches(pattern: str, module: str) -> bool:
    """Unless it is a regular expression, by whole parts of the name: `mlp.gate` is not `mlp.gate_proj`."""
    return bool(re.match(pattern[3:], module)) if pattern.startswith("re:") else f".{pattern}." in f".{module}."


@dataclass(frozen=True)
class Quantization:
    rules: list[Rule] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    headers: Mapping[str, TensorHeader] | None = None  # without a checkpoint, the config alone decides
    at_load: bool = False
    # What the GPU computes FP8 in. None: it cannot, and multiplies FP8 weights with 16-bit activations.
    fp8_type: torch.dtype | None = torch.float8_e4m3fn

    @property
    def is_stored(self) -> bool:
        """Whether the checkpoint is quantised, by its config or by its tensors."""
        return bool(self.rules) or any(header.dtype in (FP8, INT8) for header in (self.headers or {}).values())

    def format_of(self, name: str) -> Format:
        """`name` is that of the module's plain weight. If tensors are wrong, the checkpoint's check says which."""
        module = name.removesuffix(".weight")
        plain = FP8_AT_LOAD if self.at_load else PLAIN
        stated = self._stated(module)
        if self.headers is None:
            return plain if not stated or any(_matches(pattern, module) for pattern in self.skipped) else stated
        for kind in QUANTIZED_FORMATS:
            if fmt := kind.detect(module, self.headers, stated):
                return fmt
        return plain

    def locate(self, name: str) -> str:
        """A tensor and its file, for a message."""
        header = (self.headers or {}).get(name)
        return f"{header.file}: {name}" if header else name

    def _stated(self, module: str) -> Format | None:
        """A rule that names the module comes before one for all linear layers."""
        named = (rule.format for rule in self.rules if any(_matches(target, module) for target in rule.targets))
        return next(named, None) or next((rule.format for rule in self.rules if "Linear" in rule.targets), None)


def _fp8_type(device: torch.device) -> torch.dtype | None:
    if device.type != "cuda":
        return torch.float8_e4m3fn
    if torch.version.hip:
        is_gfx942 = torch.cuda.get_device_properties(device).gcnArchName.startswith("gfx942")
        return torch.float8_e4m3fnuz if is_gfx942 else None
    return torch.float8_e4m3fn if torch.cuda.get_device_capability(device) >= (8, 9) else None


def _refuse_formats_stated_elsewhere(folder: Path, config: dict[str, Any]) -> None:
    """Without a quantization_config, such a checkpoint would pass for a plain one until its tensors are here."""
    supported = f"these are, in config.json's quantization_config: {', '.join(METHODS)}"
    modelopt = read_json(path := folder / "hf_quant_config.json")
    section = modelopt.get("quantization", modelopt)
    algo = section.get("quant_algo") if isinstance(section, dict) else None
    if algo and str(algo).upper() not in PLAIN_FP8_ALGOS:
        raise EngineError(f"{path}: ModelOpt's format {algo} is not supported; {supported}")
    if isinstance(mlx := config.get("quantization"), dict) and "bits" in mlx:
        raise EngineError(f"{folder / 'config.json'}: MLX's {mlx['bits']}-bit format is not supported; {supported}")
    weights = read_json(folder / "model.safetensors.index.json").get("weight_map")
    if isinstance(weights, dict) and not any(name.endswith(".qweight") for name in weights):
        return  # a dequantised copy may still have such a file
    for file, (key, name) in SIDE_FILES.items():
        if key in read_json(folder / file):
            raise EngineError(f"{folder / file}: {name} that only this file states is not supported; {supported}")


def read_quantization(
    folder: Path,
    headers: Mapping[str, TensorHeader] | None,
    at_load: bool,
    device: torch.device,
    overrides: dict[str, Any] | None = None,
) -> Quantization:
    path = folder / "config.json"
    config = read_config_json(folder, overrides)
    stated = config.get("quantization_config") or config.get("compression_config")
    quantization = Quantization(headers=headers, at_load=at_load, fp8_type=_fp8_type(device))
    if at_load and (stated or quantization.is_stored):
        raise EngineError(f"--quantize is for 16-bit checkpoints, and {folder} is quantised already")
    if not stated:
        if headers is None:
            _refuse_formats_stated_elsewhere(folder, config)
        return quantization
    try:
        method = parse_method(stated)
        rules = method.rules()
        skipped = method.skipped() + msgspec.convert(config.get("disable_quant_module") or [], list[str])
        for pattern in (*skipped, *(target for rule in rules for target in rule.targets)):
            _matches(pattern, "")  # a bad regular expression fails here
    except (msgspec.ValidationError, ValueError, re.error) as error:
        raise EngineError(f"{path}: quantization_config: {error}") from None
    return replace(quantization, rules=rules, skipped=skipped)
