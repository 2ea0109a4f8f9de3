"""Which format each linear module is stored in.

The tensors that are there decide, because configs often leave out their skip lists. The config adds
what tensors cannot say: block sizes, and how activations are quantised.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import torch

from latentserve.errors import EngineError

from .files import read_config_json, read_json
from .methods import METHODS, parse_method
from .names import wrapped_names
from .schemes import FP8, FP8_AT_LOAD, INT8, PLAIN, QUANTIZED_FORMATS, Format, TensorHeader

MODELOPT_FILE = "hf_quant_config.json"
# Tools that state their format beside config.json, and the key that only such a file has.
SIDE_FILES = {"quantize_config.json": ("bits", "GPTQ"), "quant_config.json": ("w_bit", "AWQ")}


class Modules:
    """Those that `re:` patterns match, or whole parts of whose names are given: `mlp.gate` is not `mlp.gate_proj`."""

    def __init__(self, patterns: Sequence[str] = (), *, wrapped: bool = False) -> None:
        names = "|".join(re.escape(pattern) for pattern in patterns if not pattern.startswith("re:"))
        expressions = [pattern[3:] for pattern in patterns if pattern.startswith("re:")]
        self._expressions = [*map(re.compile, expressions + [rf"(?:.*\.)?(?:{names})(?:\.|$)"] * bool(names))]
        self._wrapped = wrapped
        self.all_linears = "Linear" in patterns

    def __contains__(self, module: str) -> bool:
        spellings = wrapped_names(module) if self._wrapped else (module,)
        return any(expression.match(name) for expression in self._expressions for name in spellings)


@dataclass(frozen=True)
class Quantization:
    rules: list[tuple[Format, Modules]] = field(default_factory=list)
    skipped: Modules = field(default_factory=Modules)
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
            return plain if not stated or module in self.skipped else stated[0]
        for kind in QUANTIZED_FORMATS:
            if fmt := kind.detect(module, self.headers, next((fmt for fmt in stated if isinstance(fmt, kind)), None)):
                return fmt
        return plain

    def locate(self, name: str) -> str:
        """A tensor and its file, for a message."""
        header = (self.headers or {}).get(name)
        return f"{header.file}: {name}" if header else name

    def _stated(self, module: str) -> list[Format]:
        """Rules that name the module come before those for all linear layers."""
        named = [fmt for fmt, targets in self.rules if module in targets]
        return named + [fmt for fmt, targets in self.rules if targets.all_linears]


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
    if isinstance(mlx := config.get("quantization"), dict) and "bits" in mlx:
        raise EngineError(f"{folder / 'config.json'}: MLX's {mlx['bits']}-bit format is not supported; {supported}")
    weights = read_json(folder / "model.safetensors.index.json").get("weight_map")
    if isinstance(weights, dict) and not any(name.endswith(".qweight") for name in weights):
        return  # a dequantised copy may still have such a file
    for file, (key, name) in SIDE_FILES.items():
        if key in read_json(folder / file):
            raise EngineError(f"{folder / file}: {name} that only this file states is not supported; {supported}")


def _find_statement(folder: Path, config: dict[str, Any], text: dict[str, Any]) -> tuple[Any, str]:
    """The quantization_config, and where it is."""
    where = f"{folder / 'config.json'}: quantization_config"
    stated = config.get("quantization_config") or text.get("quantization_config") or config.get("compression_config")
    if not stated:
        stated = read_json(folder / MODELOPT_FILE)
        stated = stated.get("quantization", stated)
        where = str(folder / MODELOPT_FILE)
        if not isinstance(stated, dict) or not stated.get("quant_algo"):
            return None, where
    if isinstance(stated, dict):
        # ModelOpt may leave its name out, and DeepSeek states its experts' type beside the rest.
        implied = {"quant_method": "modelopt"} if "quant_algo" in stated else {}
        stated = implied | {"expert_dtype": (text or config).get("expert_dtype")} | stated
    return stated, where


def read_quantization(
    folder: Path,
    headers: Mapping[str, TensorHeader] | None,
    at_load: bool,
    device: torch.device,
    overrides: dict[str, Any] | None = None,
) -> Quantization:
    config = read_config_json(folder, overrides)
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else {}
    stated, where = _find_statement(folder, config, text)
    quantization = Quantization(headers=headers, at_load=at_load, fp8_type=_fp8_type(device))
    if at_load and (stated or quantization.is_stored):
        raise EngineError(f"--quantize is for 16-bit checkpoints, and {folder} is quantised already")
    if not stated:
        if headers is None:
            _refuse_formats_stated_elsewhere(folder, config)
        return quantization
    try:
        method = parse_method(stated)
        rules = [(fmt, Modules(targets, wrapped=bool(text))) for fmt, targets in method.rules()]
        skipped = method.skipped() + msgspec.convert(config.get("disable_quant_module") or [], list[str])
        return replace(quantization, rules=rules, skipped=Modules(skipped, wrapped=bool(text)))
    except (msgspec.ValidationError, ValueError, re.error) as error:
        raise EngineError(f"{where}: {error}") from None
