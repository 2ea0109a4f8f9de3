"""`latentserve bench kernels`: the hot kernels alone, at published models' widths, each beside its floor.

A floor is the longer of two times: the bytes that must move, at the speed of a large copy or sum on this GPU, and the
arithmetic, at the speed of a large cuBLAS GEMM.
"""

import json
import math
import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from latentserve.errors import EngineError
from latentserve.kernels import experts, norm, paged_attention, prefill_attention, quantized_gemm, routing, sampling
from latentserve.kernels.act_quant import ActQuant, quantize_activations_torch
from latentserve.kernels.backend import compiling, has_e4m3
from latentserve.kernels.cache import EntryShape, write_entries_torch
from latentserve.kernels.matmul import matmul
from latentserve.kernels.matrices import Encoding, Matrices, QuantizedMatrix
from latentserve.kernels.timing import recorded, replay_seconds

from .shapes import CONFIGS

TURNS = 8  # calls in one timed graph; each reads other memory, or so much that the L2 cache cannot hold it
REST = 0.3  # seconds before each timing: large GEMMs leave the GPU's clock a third lower for a while
PAGE = 64
BLOCK = 128
FP8 = torch.float8_e4m3fn
INT4_GROUP = 32
V3_TP4 = CONFIGS["v3-tp8-rank"] | {"num_attention_heads": 32, "moe_intermediate_size": 512, "vocab_size": 32320}
# What one of eight tensor-parallel ranks holds of Kimi-K2.5's INT4 experts.
KIMI_TP8 = {"hidden_size": 7168, "moe_intermediate_size": 256, "n_routed_experts": 384, "num_experts_per_tok": 8}


class Case(NamedTuple):
    name: str
    run: Callable[[int], object]  # takes the turn
    moved: float  # bytes
    operations: float = 0
    fp8: bool = False


def _tokens(count: int) -> str:
    return f"{count} token{'s' if count > 1 else ''}"


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def _stack(count: int, rows: int, columns: int, fp8: bool) -> Matrices:
    matrix = _normal(rows, columns)
    if not fp8:
        return (matrix / columns**0.5).repeat(count, 1, 1)
    scales = torch.full((count, math.ceil(rows / BLOCK), columns // BLOCK), columns**-0.5)
    values = matrix.to(FP8).view(torch.uint8).repeat(count, 1, 1).view(FP8)
    return QuantizedMatrix(
        encoding=Encoding.FP8,
        values=values,
        scales=scales,
        rows=rows,
        columns=columns,
        row_group=BLOCK,
        column_group=BLOCK,
        act_quant=ActQuant(FP8, BLOCK),
    )


def _int4_stack(count: int, rows: int, columns: int) -> Matrices:
    return QuantizedMatrix(
        encoding=Encoding.INT4,
        values=torch.randint(-(2**31), 2**31, (count, rows, columns // 8), dtype=torch.int32),
        scales=torch.full((count, rows, columns // INT4_GROUP), columns**-0.5 / 4, dtype=torch.bfloat16),
        rows=rows,
        columns=columns,
        row_group=1,
        column_group=INT4_GROUP,
        act_quant=None,
    )


def expert_cases(config: dict[str, Any], kind: Literal["bf16", "fp8", "int4"]) -> Iterator[Case]:
    hidden, width, count = (config[key] for key in ("hidden_size", "moe_intermediate_size", "n_routed_experts"))
    rule = routing.RoutingRule(config["num_experts_per_tok"])
    local = routing.LocalExperts(range(count))
    fp8 = kind == "fp8"
    stack = _int4_stack if kind == "int4" else partial(_stack, fp8=fp8)
    gate_up = stack(count, 2 * width, hidden)
    down = stack(count, hidden, width)
    weight_bytes = {"bf16": 2, "fp8": 1, "int4": 1 / 2 + 2 / INT4_GROUP}[kind]

    def case(tokens: int) -> Case:
        x = _normal(tokens, hidden)
        live = torch.tensor([tokens])
        quantized = quantize_activations_torch(x, ActQuant(FP8, BLOCK)) if fp8 else None
        routes = [
            routing.route_torch(torch.randn(tokens, count), None, rule, local, live, torch.zeros(count).int())
            for _ in range(TURNS)
        ]
        busy = statistics.mean(int(route.counts.count_nonzero()) for route in routes)
        return Case(
            f"experts, {_tokens(tokens)}",
            lambda turn: experts.run_experts(x, quantized, gate_up, down, routes[turn], tokens * rule.top_k / count),
            busy * 3 * width * hidden * weight_bytes,
            tokens * rule.top_k * 6 * width * hidden,
            fp8,
        )

    return map(case, (1, 16, 128, 8192))


def _decode_attention_case(heads: int, rows: int, length: int, fp8: bool = False) -> Case:
    shape = EntryShape(1, 512, 64)
    pages = rows * length // PAGE
    latents = _normal(pages * PAGE, 1, 512)
    cache = shape.allocate(len(latents), latents.dtype, latents.device, fp8)
    write_entries_torch(cache, torch.arange(len(cache)), latents, _normal(len(cache), 1, 64))
    table = torch.randperm(pages).int().view(rows, -1)
    q = _normal(rows, heads, 512)
    q_rope = _normal(rows, heads, 64)
    out = _normal(rows, heads, 512)
    queries = torch.arange(rows).int(), torch.full((rows,), length).int()
    budget = paged_attention.split_budget(heads, shape, q.dtype)
    plan = paged_attention.plan_splits(*queries, table, PAGE, 1, budget)
    return Case(
        f"decode attention, {rows} x {length // 1024}k" + ", FP8" * fp8,
        lambda _: paged_attention.paged_attention(q, q_rope, cache, plan, 0.05, out),
        cache.nbytes,
        2 * rows * length * heads * (576 + 512),
    )


def _prefill_attention_case(heads: int, length: int) -> Case:
    q = _normal(2 * length, heads, 192)
    out = _normal(2 * length, heads, 128)
    lse = torch.empty(2 * length, heads)
    key, value = _normal(2 * length, heads, 256).chunk(2, dim=2)
    keys = prefill_attention.Keys(key, _normal(2 * length, 64), value)
    segments = [prefill_attention.Segment(first, length, first, length) for first in (0, length)]
    tiles = torch.tensor(prefill_attention.tile_segments(segments, True))
    return Case(
        f"prefill attention, 2 x {length // 1024}k",
        lambda _: prefill_attention.prefill_attention(q, keys, tiles, 0.05, True, out, lse),
        q.nbytes + 3 * out.nbytes,
        2 * length * length * heads * (192 + 128),
    )


def _projection_case(tokens: int, rows: int, columns: int, fp8: bool) -> Case:
    x = _normal(tokens, columns)
    out = _normal(tokens, rows)
    stacks = [_stack(1, rows, columns, fp8) for _ in range(TURNS)]

    def run(turn: int) -> object:
        stack = stacks[turn]
        return matmul(x, stack[0], out) if isinstance(stack, Tensor) else quantized_gemm.quantized_matmul(out, x, stack)

    size = rows * columns
    return Case(f"attention output, {_tokens(tokens)}", run, size * (1 if fp8 else 2), 2 * tokens * size, fp8)


def _norm_case(hidden: int, picks: int) -> Case:
    x = _normal(8192, picks, hidden)
    residual = _normal(8192, hidden)
    rule = norm.Norm(_normal(hidden), 1e-6)
    return Case(
        "sum and norm, 8192 tokens",
        lambda _: norm.add_norm(norm.Terms(x), residual, rule),
        x.nbytes + 3 * residual.nbytes,
    )


def _sampling_case(vocab: int, greedy: bool) -> Case:
    rows = torch.arange(128).int()
    logits = torch.randn(TURNS, 128, vocab)
    floats = sampling.FloatParams(
        temperature=0 if greedy else 0.8,
        top_p=1 if greedy else 0.9,
        log_min_p=-math.inf,
        frequency_penalty=0,
        presence_penalty=0,
        repetition_penalty=1,
    )
    ints = sampling.IntParams(
        top_k=0, seed_low=0, seed_high=0, first_stop_position=0, flags=0, truncated=0 if greedy else 1
    )
    float_params = torch.tensor([floats] * 128)
    int_params = torch.tensor([ints._replace(seed_low=seed) for seed in range(128)]).int()
    settings = sampling.SamplingState(
        float_params=float_params,
        int_params=int_params,
        token_counts=torch.zeros(128, vocab).int(),
        bias=torch.zeros(128, vocab),
    )
    out = rows.new_empty(128, sampling.SAMPLE_FIELDS.value)
    return Case(
        f"sampling, 128 rows, {'greedy' if greedy else 'top-p 0.9'}",
        lambda turn: sampling.sample(logits[turn], rows, rows, settings, out),
        logits[0].nbytes,
    )


def cases_of(config: dict[str, Any]) -> list[Case]:
    fp8 = "quantization_config" in config
    hidden = config["hidden_size"]
    heads = config["num_attention_heads"]
    return [
        *expert_cases(config, "fp8" if fp8 else "bf16"),
        _decode_attention_case(heads, 128, 1024),
        _decode_attention_case(heads, 16, 16384),
        _decode_attention_case(heads, 16, 16384, fp8=True),
        _prefill_attention_case(heads, 4096),
        *(_projection_case(tokens, hidden, heads * config["v_head_dim"], fp8) for tokens in (1, 128)),
        _norm_case(hidden, config["num_experts_per_tok"] + config["n_shared_experts"]),
        *(_sampling_case(config["vocab_size"], greedy) for greedy in (True, False)),
    ]


def seconds_of(run: Callable[[int], object]) -> float:
    """The median time of one call, replayed from a graph as in a decode step."""
    run(0)
    replay = recorded(run, TURNS)
    time.sleep(REST)
    return statistics.median(replay_seconds(replay, 6)) / TURNS


def _ceilings() -> dict[str, float]:
    """Each is for one second."""
    source = _normal(1 << 29)
    square = _normal(8192, 8192)
    one = torch.ones(())
    target = torch.empty_like(source)
    narrow = square.to(FP8)
    operations = 2 * 8192**3
    # In a graph `copy_` would go to the copy engines, which are a fifth slower than a kernel.
    copying = seconds_of(lambda _: torch.neg(source, out=target))
    reading = seconds_of(lambda _: source.view(-1, 4096).sum(1))
    rates = {"bytes": source.nbytes / min(copying / 2, reading)}
    rates["bf16"] = operations / seconds_of(lambda _: square @ square.T)
    if has_e4m3():
        rates["fp8"] = operations / seconds_of(
            lambda _: torch._scaled_mm(narrow, narrow.T, one, one, out_dtype=square.dtype)
        )
    return rates


def bench_kernels(args: Namespace) -> None:
    if not torch.cuda.is_available():
        raise EngineError("bench kernels needs a GPU")
    with torch.device("cuda"):
        rates = _ceilings()
        results = []
        gemms = ", ".join(f"{rates[kind] / 1e12:,.0f} TFLOP/s in {kind}" for kind in ("bf16", "fp8") if kind in rates)
        print(f"{torch.cuda.get_device_name()}: {rates['bytes'] / 1e12:.2f} TB/s, {gemms}")
        configs = CONFIGS | {"v3-tp4-rank": V3_TP4}
        models: dict[str, Callable[[], Iterable[Case]]] = {
            model: partial(cases_of, config) for model, config in configs.items()
        }
        for model, make_cases in (models | {"kimi-k2.5-tp8-rank": partial(expert_cases, KIMI_TP8, "int4")}).items():
            if "quantization_config" in configs.get(model, {}) and "fp8" not in rates:
                print(f"\n{model}: skipped, since this GPU has no FP8 arithmetic")
                continue
            cases = list(make_cases())
            with compiling():
                for case in cases:
                    case.run(0)
            print(f"\n{model:<32}{'us':>10}{'floor':>10}{'share':>8}")
            for case in cases:
                floor = 1e6 * max(case.moved / rates["bytes"], case.operations / rates["fp8" if case.fp8 else "bf16"])
                taken = 1e6 * seconds_of(case.run)
                results.append({"model": model, "kernel": case.name, "us": taken, "floor_us": floor})
                print(f"{case.name:<32}{taken:>10,.1f}{floor:>10,.1f}{floor / taken:>8.0%}", flush=True)
    report = {"device": torch.cuda.get_device_name(), "ceilings": rates, "results": results}
    Path(args.json).write_text(json.dumps(report, indent=2) + "\n")
