"""One rank's model, with its weights still to be loaded. On the meta device it is the launcher's dry run."""

from pathlib import Path

import torch

from latentserve.models.decoder import Decoder
from latentserve.models.families.registry import read_config
from latentserve.models.layers.mtp import DraftLayer
from latentserve.models.loading.checkpoint import Checkpoint
from latentserve.models.loading.quantization import read_quantization
from latentserve.models.loading.weights import Weights
from latentserve.parallel.collectives import Collectives
from latentserve.runtime.settings import Settings


def assemble(settings: Settings, collectives: Collectives, device: torch.device) -> tuple[Decoder, Weights, Checkpoint]:
    folder = Path(settings.folder)
    checkpoint = Checkpoint(folder)
    quantization = read_quantization(folder, checkpoint.headers, settings.quantize, device)
    weights = Weights(collectives.layout, device, getattr(torch, settings.dtype), quantization)
    return Decoder(*read_config(folder), weights, collectives, settings.max_model_len), weights, checkpoint


def assemble_draft_layer(settings: Settings, model: Decoder, weights: Weights) -> DraftLayer | None:
    """Without drafts, the MTP layer is neither loaded nor required."""
    return DraftLayer(model, weights) if settings.draft_tokens else None
