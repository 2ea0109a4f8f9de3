"""What crosses the links when a TP rank samples."""

from pathlib import Path

import torch

from latentserve.kernels.sampling import SAMPLE_FIELDS
from latentserve.launch.options import Options
from latentserve.launch.preflight import resolve_settings
from latentserve.models.loading.dummy import load_dummy
from latentserve.parallel.one_rank import OneRankCollectives
from latentserve.runtime.worker.assembly import assemble
from latentserve.runtime.worker.rows import Rows
from latentserve.runtime.worker.sampler import Sampler

VOCAB = 8192


def received_logits_share(folder: Path, tp: int, rows: int) -> float:
    """The bytes that the real sampler receives, over all logits in fp32. No sampling parameter changes them."""
    shape = {"vocab_size": VOCAB, "num_attention_heads": tp, "num_key_value_heads": tp}
    settings = resolve_settings("demo", Options(device="cpu", tp=tp, load_format="dummy", hf_overrides=shape), folder)
    collectives = OneRankCollectives(settings.layout)
    cpu = torch.device("cpu")
    model, _ = assemble(settings, collectives, cpu)
    load_dummy(model.weights, lambda _: None)
    sampler = Sampler(settings, model, Rows(settings, cpu).sampling)
    null_rows = torch.zeros(rows, dtype=torch.int32)
    hidden_states = torch.zeros(rows, settings.hidden_size)
    sampler.draw(
        hidden_states, null_rows, null_rows, sampler.new_logits(rows), null_rows.new_empty(rows, SAMPLE_FIELDS.value)
    )
    return collectives.traffic.bytes / (rows * VOCAB * torch.float32.itemsize)
