"""Refuses a model whose weights alone are more than the memory there is, before they are downloaded."""

from dataclasses import replace
from pathlib import Path

import psutil
import torch

from latentserve.errors import EngineError
from latentserve.models.loading.checkpoint import INDEX
from latentserve.models.loading.files import read_json
from latentserve.parallel.layout import Layout
from latentserve.runtime.settings import Settings

from .estimates import GIB, Cluster, fewest_gpus
from .sizes import ModelSizes

SMALL = GIB  # fits anywhere, and asking a GPU for its size starts CUDA's driver


def check_fit(settings: Settings) -> None:
    """In doubt it lets the model through: the worker then finds out."""
    layout = settings.layout
    stated = _sizes(settings, settings.quantize)
    as_stated = stated.quantized or settings.load_format == "dummy" or _is_plain(Path(settings.folder))
    least = stated if as_stated else _sizes(settings, quantize=True)
    sharing = range(0, settings.local_workers, settings.gpus or 1)  # the ranks on GPU 0, or all on the CPU
    try:
        most = least.of(layout).weights * len(sharing)  # as if each had rank 0's share
    except EngineError:  # the config may state a format for tensors that are not in it; their headers decide
        return
    if most <= SMALL:
        return
    if settings.device == "cpu":
        memory = psutil.virtual_memory().total + psutil.swap_memory().total
        where = "memory and swap have"
    else:
        memory = torch.cuda.get_device_properties(0).total_memory
        where = "GPU 0 has"

    def weights(model: ModelSizes) -> int:
        return sum(model.of(replace(layout, rank=rank)).weights for rank in sharing)

    if most <= memory or weights(least) <= memory:
        return
    raise EngineError(
        f"{settings.model} does not fit: with {layout} its weights need {weights(stated) / GIB:,.1f} GiB, "
        f"and {where} {memory / GIB:,.1f} GiB. {_advice(settings, stated, memory)}"
    )


def _sizes(settings: Settings, quantize: bool, dtype: str | None = None) -> ModelSizes:
    return ModelSizes(
        Path(settings.folder),
        dtype or settings.dtype,
        quantize=quantize,
        drafts=settings.draft_tokens,
        overrides=settings.hf_overrides,
    )


def _is_plain(folder: Path) -> bool:
    """Tensors can be in 8 bits although the config does not say so. The index would list their scales."""
    names = read_json(folder / INDEX).get("weight_map")
    return bool(names) and isinstance(names, dict) and not any("weight_scale" in name for name in names)


def _advice(settings: Settings, stated: ModelSizes, memory: int) -> str:
    choices = {"": stated}
    if settings.dtype == "float32":
        choices[" --dtype bfloat16"] = _sizes(settings, settings.quantize, "bfloat16")
    if not stated.quantized:
        choices[" --quantize fp8"] = _sizes(settings, quantize=True)
    if settings.device == "cpu":
        fitting = [f"{Layout()}{flags}" for flags, model in choices.items() if model.of(Layout()).weights < memory]
        return (
            f"These would fit: {'; '.join(fitting)}" if fitting else "`latentserve plan` shows the GPUs that it needs"
        )
    cluster = Cluster(memory * settings.memory_fraction)
    fewest = {flags: found for flags, model in choices.items() if (found := fewest_gpus(model, cluster))}
    fitting = [
        f"{found}{flags}" for flags, found in fewest.items() if settings.one_rank or found.world <= settings.gpus
    ]
    if fitting:
        return f"These would fit: {'; '.join(fitting)}. `latentserve plan` compares all layouts"
    needs = ", or ".join(f"{found.world} such GPUs ({found}{flags})" for flags, found in fewest.items())
    return f"It needs {needs or 'larger GPUs'}, and torch sees {settings.gpus}"
