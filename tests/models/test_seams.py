"""What a family may do without a kernel of its own: other kinds of cache, its own residual, two calls of a layer."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from latentserve.kernels import backend
from latentserve.kernels.cache import EntryShape, write_entries_torch
from latentserve.kernels.paged_attention import paged_attention
from latentserve.models.batch import SCRATCH_INTS, Scratch
from latentserve.models.cache import Cache, PagedSpec, StateSpec
from latentserve.models.config import ModelConfig
from latentserve.models.families import deepseek, registry
from latentserve.models.family import Family
from latentserve.models.layers.pre_norm import PreNormLayer
from latentserve.models.layers.residual import Residual
from latentserve.parallel.collectives import Collectives, Scope
from latentserve.runtime.messages import DecodeGraph, PrefillGraph
from latentserve.runtime.worker.assembly import assemble
from latentserve.runtime.worker.graphs import Graphs
from latentserve.runtime.worker.startup import warm_up
from latentserve.runtime.worker.transfers import Upload
from latentserve.runtime.worker.worker import Worker
from tests.tiny import CONFIGS

from .harness import random_tokens
from .in_process import InProcess, config_only

HIDDEN, RATIO, DECAY = CONFIGS["llama"]["hidden_size"], 4, 0.8
CPU = torch.device("cpu")


class Compressed:
    """Attends over every fourth token. A second cache, which attention does not read, keeps those tokens too."""

    scope, act_quant = Scope.REPLICA, None

    def __init__(self):
        entry = EntryShape(1, HIDDEN, HIDDEN)
        self.caches = tuple(Cache(PagedSpec(entry=entry, heads=heads, tokens_per_entry=RATIO)) for heads in (1, 0))

    def __call__(self, x, batch):
        x = x.values[:, None]
        (cache, metadata), (spare, unread) = map(batch.paged_cache, self.caches)
        write_entries_torch(spare, unread.slot_mapping, x, x.flip(2))
        assert unread.paged_queries is None and len(spare) == len(cache)
        cache.copy_(spare)
        out, count = metadata.new_output(x, 1, HIDDEN), len(metadata.paged_queries.rows)
        paged_attention(x[:count], None, cache, metadata.paged_queries, 0.1, out[:count])
        return out[:, 0]


class Recurrent:
    scope, act_quant = Scope.REPLICA, None

    def __init__(self):
        self.caches = (Cache(StateSpec(shape=(HIDDEN,), dtype=torch.float32)),)

    def __call__(self, x, batch):
        state, out = batch.caches[self.caches[0]], torch.empty_like(x.values)
        for token, (row, position) in enumerate(zip(batch.tokens.rows, batch.tokens.positions, strict=True)):
            out[token] = state[row] = DECAY * state[row] * (position > 0) + x.values[token]
        return out


class Tripling(Residual):
    def apply(self, norm, sublayer, scale=1.0):
        super().apply(norm, sublayer, 3 * scale)


def toy_logprobs(embedding, ids):
    """The whole sequence at once. Dummy norms have no gain, and the head is the embedding."""
    x, position = embedding[ids], torch.arange(len(ids))
    normed = F.rms_norm(x, (HIDDEN,), eps=1e-5)
    seen = (position <= position[:, None]) & (position % RATIO == RATIO - 1)
    weights = (0.1 * normed @ normed.T).masked_fill(~seen, -torch.inf).softmax(1).nan_to_num()
    x = x + 3 * weights @ normed.flip(1)
    x = x + 3 * (DECAY ** (position[:, None] - position).clamp(min=0)).tril() @ F.rms_norm(x, (HIDDEN,), eps=1e-5)
    return (F.rms_norm(x, (HIDDEN,), eps=1e-5) @ embedding.T / 100).log_softmax(1)


@pytest.fixture
def toy(tmp_path, monkeypatch):
    def build_layer(weights, config, index):
        return PreNormLayer.under("layer", weights, config, Compressed(), Recurrent())

    monkeypatch.setattr(
        registry, "FAMILIES", [("LlamaForCausalLM", "llama", Family(ModelConfig, build_layer, residual=Tripling))]
    )
    return config_only(tmp_path, CONFIGS["llama"] | {"num_hidden_layers": 1, "logits_scaling": 100})


@pytest.mark.parametrize("graphs", [{}, {"graph_tokens": [16]}], ids=["eager", "graph shapes"])
def test_compressed_and_per_request_caches_under_chunks_reused_rows_and_preemption(toy, graphs):
    sizes = {"max_running": 2, "max_step_tokens": 13, "page_size": 8, "kv_tokens": 80}
    engine = InProcess(toy, graphs, no_prefix_cache=True, **sizes)
    prompts = [random_tokens(size, size) for size in (30, 21, 1, 7)]
    for prompt, (tokens, logprobs) in zip(prompts, engine.generate(prompts, 25), strict=True):
        expected = toy_logprobs(engine.model.embedding, prompt + tokens)[len(prompt) - 1 : -1]
        torch.testing.assert_close(torch.tensor(logprobs), expected[range(25), tokens], atol=1e-4, rtol=0)
    assert engine.scheduler.load()[0].preemptions
    assert engine.worker.kv_cache.page_bytes == 2 * (8 // RATIO) * 2 * HIDDEN * 4


def test_a_moe_layer_can_run_twice_in_one_pass(tmp_path, monkeypatch):
    """As two micro-batches would."""

    class Twice(Residual):
        def run(self, sublayer, x, scale=1.0):
            if not sublayer.caches:
                super().run(sublayer, x, scale)
            return super().run(sublayer, x, scale)

    def results_and_load():
        engine = InProcess(config_only(tmp_path, CONFIGS["v3"]))
        return engine.generate([random_tokens(30, 0)], 3), engine.worker.eplb.load()[0]

    expected, load = results_and_load()
    monkeypatch.setattr(
        registry, "FAMILIES", [("DeepseekV3ForCausalLM", "deepseek_v3", replace(deepseek.DEEPSEEK_V3, residual=Twice))]
    )
    actual, doubled = results_and_load()
    assert actual == expected and load.sum() and (doubled == 2 * load).all()


def test_the_launcher_s_dry_run_builds_the_deterministic_worker_s_model(tmp_path):
    engine = InProcess(config_only(tmp_path, CONFIGS["v3"]), {"deterministic": True}, dp=2)
    dry, _ = assemble(engine.settings, Collectives(engine.settings.layout), torch.device("meta"))
    assert [model.moe_layers[0].experts.fused_shared for model in (dry, engine.model)] == [0, 0]


def test_warm_up_runs_each_pair_of_kinds_of_layers_and_a_request_all_layers(tmp_path):
    engine = InProcess(config_only(tmp_path, CONFIGS["v3"] | {"num_hidden_layers": 9, "first_k_dense_replace": 3}))
    ran = []
    engine.model.layers = [
        lambda residual, index=index, layer=layer: (ran.append(index), layer(residual))
        for index, layer in enumerate(engine.model.layers)
    ]
    warm_up(engine.worker, engine.settings)
    engine.generate([[1, 2]], 1)
    assert ran == [0, 1, 2, 3, 7, 8, *range(9)]


def test_a_step_s_phases_and_layers_have_nvtx_ranges(tmp_path, monkeypatch):
    engine = InProcess(config_only(tmp_path, CONFIGS["v3"] | {"num_hidden_layers": 2}), draft_tokens=1)
    ranges = []
    monkeypatch.setattr(backend, "_has_nvtx", lambda: True)
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", ranges.append)
    monkeypatch.setattr(torch.cuda.nvtx, "range_pop", lambda: ranges.append("/"))
    engine.generate([[1, 2]], 1)
    assert " ".join(ranges) == "step 1 pack / forward layer 0 / layer 1 / / sample / draft / /"


def test_scratch_is_zero_and_handed_out_once_also_past_its_end():
    scratch = Scratch(CPU)
    for count in (5, SCRATCH_INTS - 12, 4, 3):
        part = scratch.zeros(count)
        assert len(part) == count and not part.any() and part.data_ptr() % 16 == 0
        part += 1


def test_an_upload_larger_than_its_buffer_arrives_whole():
    arrays = [np.arange(5), np.arange(60).reshape(20, 3).T, np.arange(7, 9), np.zeros(0)]
    upload = Upload(torch.zeros(16, dtype=torch.int32))
    tensors = list(map(upload.add, arrays))
    upload.send()
    assert [tensor.tolist() for tensor in tensors] == [array.tolist() for array in arrays]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"draft_tokens": 2},
        {"draft_tokens": 1, "tp": 2, "dp": 2},
        {"draft_tokens": 1, "dp": 2, "quantize": "fp8", "two_batch_overlap": True, "overlap_min_tokens": 4},
    ],
    ids=str,
)
def test_a_graph_finds_every_step_s_inputs_where_it_was_captured(tmp_path, monkeypatch, options):
    """Like a CUDA graph, the closure of the capture keeps its sizes and reads the same memory again."""
    sizes = {"max_running": 3, "max_step_tokens": 40, "page_size": 8}
    prompts = [[token % 100 for token in random_tokens(size, size)] for size in (12, 30, 1, 50, 5, 20)]
    prompts.append([*prompts[1][:27], 3])
    turns = [[*prompts[3][:48], *range(35)]]
    shapes = {"graph_rows": [1, 3], "graph_tokens": [16, 40]}
    captured, replayed = {}, set()
    monkeypatch.setattr(Worker, "capture", lambda *_: None)
    uncaptured = InProcess(config_only(tmp_path, CONFIGS["v3"]), shapes, **sizes, **options)
    expected = [uncaptured.generate(each, 6) for each in (prompts, turns)]
    monkeypatch.undo()

    def capture(self, key, launch):
        output = launch() if isinstance(key, tuple) else None  # of a packed MLP
        captured[key] = launch if output is None else lambda: output.copy_(launch())
        return output

    monkeypatch.setattr(Graphs, "capture", capture)
    monkeypatch.setattr(Graphs, "replay", lambda self, key: captured[key]())
    engine = InProcess(tmp_path, shapes, **sizes, **options)
    monkeypatch.setattr(Graphs, "run", lambda self, form, launch: (replayed.add(form), captured[form]()))
    assert [engine.generate(each, 6) for each in (prompts, turns)] == expected
    assert {type(form) for form in replayed} == {DecodeGraph, PrefillGraph} and len(replayed) >= 4
