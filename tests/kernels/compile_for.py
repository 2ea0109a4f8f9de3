"""Compiles what engines would launch, for a GPU that need not be there.

usage: python -m tests.kernels.compile_for TARGET      prints each kernel's name and shared memory
"""

import contextlib
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import msgspec
import torch
import triton
from triton.backends.compiler import GPUTarget

from latentserve.kernels import backend

# target: (Triton's name, the FP8 type that it computes in, bytes of shared memory)
TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), None, 163 << 10),
    "sm_90": (GPUTarget("cuda", 90, 32), torch.float8_e4m3fn, 227 << 10),
    "gfx942": (GPUTarget("hip", "gfx942", 64), torch.float8_e4m3fnuz, 64 << 10),
}


def stand_in_for(name):
    """Call before any kernel module is imported."""
    target, hopper = TARGETS[name][0], name == "sm_90"
    driver = {"get_current_target": lambda: target, "get_current_device": lambda: 0, "get_current_stream": lambda _: 0}
    triton.runtime.driver.set_active(SimpleNamespace(**driver))

    def compile_only(kernel, grid, *args, **constants):
        compiled = kernel.run(*args, grid=grid, warmup=True, PDL=hopper, **constants)
        print(compiled.name, compiled.metadata.shared)

    backend.launch, backend.by_device = compile_only, lambda on_gpu, twin: on_gpu
    backend.is_hopper = backend.has_e4m3 = lambda: hopper
    torch.cuda.get_device_capability = lambda: (9, 0)  # asked only of a Hopper
    torch.mm = torch.bmm = lambda *args, **options: None  # the CPU lacks some of their forms


def warm_up(model, fp8_type, invariant=False, **options):
    from latentserve.launch.options import Options
    from latentserve.launch.preflight import resolve_settings
    from latentserve.models.loading import quantization
    from latentserve.parallel.collectives import Collectives
    from latentserve.parallel.layout import Layout
    from latentserve.runtime.worker.assembly import assemble
    from latentserve.runtime.worker.warmup import warmup_plans
    from latentserve.runtime.worker.worker import Worker

    quantization._fp8_type = lambda device: fp8_type
    sizes = {"max_running": 2, "max_step_tokens": 4, "page_size": 64}
    settings = resolve_settings(str(model), Options(device="cpu", dtype="bfloat16", **sizes, **options), Path())
    settings, cpu = (
        msgspec.structs.replace(settings, device="cuda", graph_rows=[1], deterministic=invariant),
        torch.device("cpu"),
    )
    decoder, _ = assemble(settings, Collectives(Layout()), cpu)
    worker = Worker(settings, decoder)
    for plan in warmup_plans(settings):
        worker.run(plan)


def compile_formats(fp8_type):
    """Each kind of quantised product, and the largest tiles at DeepSeek's widths."""
    from dataclasses import replace

    from latentserve.kernels import absorb, experts, lone_token, prefill_attention, quantized_gemm, routing

    from .test_attention import check_paged
    from .test_four_bits import random_four_bits
    from .test_quantized import random_matrix

    def on_this_gpu(matrix):
        if matrix.values.dtype != torch.float8_e4m3fn or fp8_type == torch.float8_e4m3fn:
            return matrix
        if fp8_type is None:
            return replace(matrix, act_quant=None)
        return replace(matrix, values=matrix.values.view(fp8_type), act_quant=replace(matrix.act_quant, dtype=fp8_type))

    x, live = torch.zeros(8, 256, dtype=torch.bfloat16), torch.tensor([8])
    local, counts = routing.LocalExperts(range(2)), torch.zeros(2, dtype=torch.int32)
    assignment = routing.route_torch(torch.zeros(8, 2), None, routing.RoutingRule(1), local, live, counts)
    routing.assign(assignment.topk_ids, assignment.topk_weights, range(2), counts)
    route = routing.Route(None, routing.RoutingRule(1), routing.LocalExperts(range(2), 1), live, counts)
    lone_token.run_lone_token(x[:1], x[:2], route, x.new_zeros(3, 512, 256), x.new_zeros(3, 256, 256), counts)
    for kind in ("fp8-block-group", "int8-channel-static", None):
        gate_up, down = (
            on_this_gpu(random_matrix(kind, 2, rows, 256)) if kind else x.new_zeros(2, rows, 256) for rows in (512, 256)
        )
        experts.moe_sum(experts.run_experts(x, None, gate_up, down, assignment, 1000), x, assignment)
    for kind in ("awq", "mxfp4", "nvfp4"):
        gate_up, down = random_four_bits(kind, 2, 512, 1024), random_four_bits(kind, 2, 1024, 256)
        for tokens_per_expert in (0.1, 1000) if kind == "awq" else (0.1,):
            experts.run_experts(x.repeat(1, 4), None, gate_up, down, assignment, tokens_per_expert)
    gate_up, down = random_four_bits("mxfp4", 2, 1024, 256), random_four_bits("mxfp4", 2, 256, 512)
    experts.run_experts(x, None, gate_up, down, assignment, 1)  # the deepest step of the small tile
    long = on_this_gpu(random_matrix("int8-channel-token", 1, 256, 1024))
    quantized_gemm.quantized_matmul(x, x.repeat(1, 4), long)
    wide = on_this_gpu(random_matrix("fp8-block-group", 1, 128, 2048))
    for tokens in (100, 500):
        quantized_gemm.quantized_matmul(x.new_zeros(tokens, 128), x.new_zeros(tokens, 2048), wide)
    q, lse, tiles = x.new_zeros(8, 2, 192), torch.zeros(8, 2), counts.new_zeros(1, 4)
    keys = prefill_attention.Keys(q[..., :128], q[:, 0, 128:], q[..., :128])
    prefill_attention.prefill_attention(q, keys, tiles, 1.0, True, x, lse)
    absorb.absorb_values(x.new_zeros(8, 2, 512), x.new_zeros(2, 128, 512), x.new_zeros(8, 2, 128), long.act_quant)
    for heads, fp8 in ((16, False), (16, True), (128, False), (128, True)):
        with contextlib.suppress(AssertionError):  # nothing ran, so the results are wrong
            check_paged([3], heads, 1, 512, 64, 64, 1, 1, torch.bfloat16, fp8)


def compile_peers():
    from latentserve.kernels.peer.mailboxes import Mailboxes, buffer_bytes
    from latentserve.kernels.token_rows import RowFormat, pack_rows, unpack_rows

    from .peer_rounds import INT8, Round

    buffer = torch.zeros(buffer_bytes(2, 1, 512), dtype=torch.uint8)
    Round(2, 256, 1, torch.bfloat16, "cpu").run(Mailboxes.over(buffer, [0, 0], 0, 1, 512, 1))
    rows = torch.zeros(1, RowFormat(logits=6, width=256, groups=8).words, dtype=torch.int32)
    for copy in (pack_rows, unpack_rows):
        copy(rows, torch.zeros(1, 6), INT8.allocate(rows, 1, 256))


if __name__ == "__main__":
    stand_in_for(sys.argv[1])
    from tests.tiny import write_tiny

    from .compile_sparse import compile_sparse
    from .compile_stateful import compile_stateful

    fp8 = TARGETS[sys.argv[1]][1]
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        warm_up("demo", fp8, quantize="fp8", kv_dtype="fp8", draft_tokens=1, return_routed_experts=True)
        compile_formats(fp8)
        compile_peers()
        compile_sparse(every=sys.argv[1] != "sm_90")
        compile_stateful(every=sys.argv[1] != "sm_90")
        warm_up(write_tiny("granite", scratch), fp8, invariant=True)
