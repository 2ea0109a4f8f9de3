"""One rank's model, with its weights still to be loaded. On the meta device it is the launcher's dry run."""

from pathlib import Path

import torch

from latentserve.models.decoder import Decoder
from latentserve.models.families.registry import read_config
from latentserve.models.loading.checkpoint import Checkpoint
from latentserve.models.loading.quantization import read_quantization
from latentserve.models.loading.weights import Weights
from latentserve.parallel.collectives import Collectives
from latentserve.runtime.settings import Settings


def assemble(settings: Settings, collectives: Collectives, device: torch.device) -> tuple[Decoder, Checkpoint | None]:
    """There is no checkpoint for dummy weights."""
    folder = Path(settings.folder)
    checkpoint = None if settings.load_format == "dummy" else Checkpoint(folder)
    headers = checkpoint.headers if checkpoint else None
    weights = Weights(
        layout=collectives.layout,
        device=device,
        dtype=getattr(torch, settings.dtype),
        quantization=read_quantization(folder, headers, settings.quantize, device, settings.hf_overrides),
        max_len=settings.max_model_len,
        batch_invariant=settings.deterministic,
    )
    family, config = read_config(folder, settings.hf_overrides)
    return Decoder(family, config, weights, collectives, drafts=settings.draft_tokens > 0), checkpoint
