"""Full-size checkpoints with seeded random weights, in the published layout.

The embedding dominates the residual stream, so different tokens choose different experts, as they do in
a trained model. Constant weights would send all tokens to a few experts, and flatter any engine.
"""

import json
import math
from collections import ChainMap, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from latentserve.errors import EngineError
from latentserve.kernels.act_quant import quantize_blocks
from latentserve.models.decoder import Decoder
from latentserve.models.families.registry import read_config
from latentserve.models.loading.checkpoint import INDEX
from latentserve.models.loading.files import read_json
from latentserve.models.loading.quantization import read_quantization
from latentserve.models.loading.weights import Weights
from latentserve.parallel.collectives import Collectives
from latentserve.parallel.layout import Layout

RESIDUAL_GAIN = 0.2  # of the projections that write to the residual stream
WRITERS = 8
SHARD_ELEMENTS = 600_000_000


def _random_tensors(name: str, weights: Weights, generator: torch.Generator) -> dict[str, Tensor]:
    """The tensor `name`, and its scales if it is quantised."""
    shape = weights.shapes[name]
    noise = torch.randn(shape, generator=generator, device=generator.device)
    if len(shape) == 1:
        return {name: 0.002 * noise if name.endswith("bias") else torch.ones_like(noise).bfloat16()}
    gain = RESIDUAL_GAIN if name.endswith(("o_proj.weight", "down_proj.weight")) else 1
    noise *= 1 if "embed_tokens" in name else gain / shape[1] ** 0.5
    if f"{name}_scale_inv" not in weights.shapes:
        return {name: noise.bfloat16()}
    values, scales = quantize_blocks(noise, (128, 128))
    return {name: values[: shape[0], : shape[1]], f"{name}_scale_inv": scales}


def write_checkpoint(config: dict[str, Any], folder: Path) -> None:
    """Does nothing if `folder` holds this checkpoint, whole. Refuses to overwrite anything else."""
    folder.mkdir(parents=True, exist_ok=True)
    stamped = config | {"random_weights": True}
    if any(folder.iterdir()) and read_json(folder / "config.json") != stamped:
        raise EngineError(f"{folder} holds other files; give an empty folder for the generated checkpoint")
    if (folder / INDEX).exists():
        return
    (folder / "config.json").write_text(json.dumps(stamped, indent=2))
    meta = torch.device("meta")
    weights = Weights(Layout(), meta, torch.bfloat16, read_quantization(folder, None, False, meta))
    Decoder(*read_config(folder), weights, Collectives(Layout()), drafts=bool(config.get("num_nextn_predict_layers")))
    shards, elements = defaultdict(list), 0
    for name, shape in weights.shapes.items():
        if not name.endswith("_scale_inv"):
            shards[elements // SHARD_ELEMENTS].append(name)
            elements += math.prod(shape)

    def write(number: int, names: list[str]) -> dict[str, str]:
        generator = torch.Generator("cuda" if torch.cuda.is_available() else "cpu").manual_seed(number)
        tensors = {
            key: tensor.contiguous().cpu()
            for name in names
            for key, tensor in _random_tensors(name, weights, generator).items()
        }
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        save_file(tensors, folder / file, metadata={"format": "pt"})
        return dict.fromkeys(tensors, file)

    with ThreadPoolExecutor(WRITERS) as pool:
        weight_map = dict(ChainMap(*pool.map(write, range(len(shards)), shards.values())))
    torch.cuda.empty_cache()
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))  # last: marks it whole
