"""With --deterministic, a request's tokens and logprobs are bitwise the same however it is run."""

import random

import pytest

from latentserve import Engine, SamplingParams
from latentserve.launch.tools.bench.checkpoints import write_checkpoint
from latentserve.launch.tools.bench.shapes import CONFIGS
from tests.drafts.probes import draft_in_turns
from tests.injection import injected

from . import probes

pytestmark = pytest.mark.gpu

VOCAB = 4000
# DeepSeek-V2-Lite's widths, and so its kernels, in two layers with few experts and an MTP layer.
CONFIG = CONFIGS["v2-lite"] | {
    "num_hidden_layers": 2,
    "n_routed_experts": 12,
    "num_nextn_predict_layers": 1,
    "vocab_size": VOCAB,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
RNG = random.Random(0)
PROMPTS = [RNG.choices(range(VOCAB), k=size) for size in (1100, 1, 70, *(RNG.randint(2, 150) for _ in range(61)))]
WATCHED = 3


def params(index, **fields):
    kind = {"temperature": 0} if index % 2 else {"temperature": 3.0, "top_p": 0.9, "frequency_penalty": 0.3}
    return SamplingParams(max_tokens=128, seed=index, ignore_eos=True, logprobs=3, **kind, **fields)


def bits(output):
    return output.token_ids, output.logprobs, output.top_logprobs


def alone(engine):
    return [engine.generate(PROMPTS[index], params(index, prompt_logprobs=2)) for index in range(WATCHED)]


def in_a_crowd(engine, **fields):
    """The watched requests come last, so that they are the first to be preempted."""
    order = range(len(PROMPTS))[::-1]
    outputs = engine.generate_batch([PROMPTS[index] for index in order], [params(index, **fields) for index in order])
    return outputs[::-1]


def start(tmp_path, **options):
    write_checkpoint(CONFIG, tmp_path / "model")
    # The cache admits the whole crowd, and cannot hold all that it generates.
    sizes = {"max_running": 64, "max_step_tokens": 640, "kv_tokens": 14_336, "max_model_len": 2048}
    with injected(probes.watch_serving, folder=tmp_path):
        return Engine(tmp_path / "model", device="cuda", share_gpu=True, quiet=True, **sizes | options)


def check(engine):
    expected = alone(engine)
    cached, scored = in_a_crowd(engine), in_a_crowd(engine, prompt_logprobs=2)
    assert cached[0].cached_tokens and engine.stats().preemptions
    assert list(map(bits, cached)) == list(map(bits, scored))
    assert list(map(bits, cached[:WATCHED])) == list(map(bits, expected))
    for first, second in zip(expected, scored, strict=False):
        assert (first.prompt_logprobs, first.prompt_top_logprobs) == (
            second.prompt_logprobs,
            second.prompt_top_logprobs,
        )
    return cached


@pytest.mark.parametrize("tp", [1, 2])
def test_alone_and_in_a_batch_of_64(tp, tmp_path):
    with start(tmp_path, tp=tp, deterministic=True) as engine:
        check(engine)
    assert set(probes.events(tmp_path, 0)) == {"replay"}


def test_three_replicas_sum_in_rank_order():
    """Each copy of a prompt lands on some replica, and at some place in its batch."""
    sizes = {"max_running": 4, "max_step_tokens": 16, "kv_tokens": 1024}
    sampled = SamplingParams(max_tokens=4, seed=1, temperature=2.0, ignore_eos=True, logprobs=3)
    with Engine("demo", dp=3, device="cuda", share_gpu=True, quiet=True, deterministic=True, **sizes) as engine:
        expected = bits(engine.generate("1234", sampled))
        outputs = engine.generate_batch(["1234", "7", "1234", "1234", "98765"] * 2, sampled)
    assert [bits(output) == expected for output in outputs] == [True, False, True, True, False] * 2


def test_drafts_chunks_graphs_and_a_new_engine_change_nothing(tmp_path):
    switch = tmp_path / "turns"
    with (
        injected(draft_in_turns, role="scheduler", switch=switch),
        start(tmp_path, deterministic=True, draft_tokens=2) as engine,
    ):
        drafted = in_a_crowd(engine)
        assert engine.stats().mean_accepted_length > 1.1
        switch.touch()
        assert list(map(bits, in_a_crowd(engine))) == list(map(bits, drafted))
    assert set(probes.events(tmp_path, 0)) == {"replay"}
    with start(tmp_path, deterministic=True, max_step_tokens=100, no_cuda_graphs=True) as engine:
        assert list(map(bits, in_a_crowd(engine))) == list(map(bits, drafted))


def test_the_default_mode_fails_this_check(tmp_path):
    with start(tmp_path) as engine:
        assert list(map(bits, alone(engine))) != list(map(bits, in_a_crowd(engine)[:WATCHED]))
