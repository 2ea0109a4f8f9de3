"""Prints the Triton and cuBLAS launches of rank 0's decode step for 16 requests on Hopper, with no GPU.

usage: python -m tests.kernels.count_launches FOLDER TP DP
"""

import sys
from pathlib import Path
from unittest import mock

import msgspec
import torch

from latentserve.kernels import backend

from .compile_for import stand_in_for

if __name__ == "__main__":
    stand_in_for("sm_90")
    launches = backend.launch = torch.mm = torch.bmm = mock.Mock(return_value=None)
    backend.multiprocessors = lambda: 132

    from latentserve.launch.options import Options
    from latentserve.launch.preflight import resolve_settings
    from latentserve.models.loading import quantization
    from latentserve.parallel.one_rank import OneRankCollectives
    from latentserve.runtime.worker.assembly import assemble
    from latentserve.runtime.worker.warmup import decode_plan
    from latentserve.runtime.worker.worker import Worker

    quantization._fp8_type = lambda device: torch.float8_e4m3fn
    sizes = {"tp": int(sys.argv[2]), "dp": int(sys.argv[3]), "max_running": 16, "max_model_len": 4096, "page_size": 64}
    options = Options(device="cpu", dtype="bfloat16", load_format="dummy", **sizes)
    settings = msgspec.structs.replace(resolve_settings(sys.argv[1], options, Path()), device="cuda")
    model, _ = assemble(settings, OneRankCollectives(settings.layout), torch.device("cpu"))
    Worker(settings, model).run(decode_plan(settings, 16))
    print(launches.call_count)
