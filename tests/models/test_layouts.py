"""Every family and layout gives transformers' logprobs, with prefix cache, chunking and preemption in play."""

import pytest

from latentserve.runtime.step_forms import SHORT_EXTENSION
from tests.tiny import reference_model

from .harness import case, random_tokens, sampled, start_rig

STEP_TOKENS = 64
LAYOUTS = [(1, 1, 1), (2, 1, 1), (2, 1, 2), (3, 1, 1), (1, 2, 1), (1, 2, 2), (2, 2, 2), (2, 2, 4)]
QUICK = {"v2": [(1, 1, 1), (1, 2, 1)], "v3": [(2, 1, 1), (2, 2, 2)]}
# Every family runs in the three basic layouts; these always, and the others in the full suite.
BASIC = [(1, 1, 1), (2, 1, 1), (1, 2, 2)]
FAMILIES = {
    "llama3": [(2, 1, 1)],
    "granite": [(1, 2, 2)],
    "longcat": [],
    "deepseek-moe": [(1, 1, 1)],
    "chatglm3": [],
    "glm4": [(1, 1, 1)],
    "command-r": [],
    "command-r-plus": [(2, 1, 1)],
    "dbrx": [(1, 1, 1)],
    "glm-4.7-flash": [],
    "kimi-k2.5": [],
    "mistral-small-4": [],
}
CASES = [
    *(case(kind, *layout, full=layout not in FAMILIES[kind]) for kind in FAMILIES for layout in BASIC),
    case("longcat", 2, 1, 2),  # identity experts count once
    case("longcat", 2, 2, 2, full=True),
    case("glm4", 3, 1, 1, full=True),  # two ranks read one KV head of the fused matrix and its bias
    case("command-r-plus", 4, 1, 1, full=True),  # and of the key norm
    case("command-r-plus", 2, 2, 1, full=True),
    case("dbrx", 2, 2, 2, full=True),
    *(case(kind, *layout, full=layout not in QUICK[kind]) for kind in QUICK for layout in LAYOUTS),
    case("v2-lite", 1, 1, 1, full=True),
    case("kimi", 1, 1, 1),
    case("moonlight", 1, 1, 1, full=True),
    case("llama", 3, 1, 1),  # more ranks than KV heads
    case("v2-lite", 5, 1, 5, full=True),  # one head a rank
    case("v3", 3, 2, 3, full=True),  # an expert group spans two replicas
    case("kimi", 1, 3, 3, full=True),
    case("moonlight", 2, 2, 1, full=True),
    case("llama", 1, 1, 1, full=True),
    case("llama", 2, 2, 1, full=True),
    case("llama3", 4, 1, 1, full=True),
    case("granite", 4, 1, 2, full=True),
    case("granite", 2, 2, 4, full=True),
]


def check_under_pressure(rig):
    stem = random_tokens(150, seed=0)
    # Each replica scores the stem, and so has it cached.
    rig.run(*[(stem, sampled(2, prompt_logprobs=2))] * rig.dp)
    chunks = [chunk for step in rig.steps()[0] for chunk in step.chunks]
    assert chunks == [[0, 64], [64, 64], [128, 22]]

    prompts = [stem + random_tokens(50, seed=1), stem + random_tokens(5, seed=2), stem[:70], random_tokens(33, seed=3)]
    requests = [(prompt, sampled(40, seed=seed)) for prompt in prompts for seed in range(rig.dp)]
    requests += [(random_tokens(size, seed=size), sampled(20, prompt_logprobs=0)) for size in (1, 7, 90)]
    outputs = rig.run(*requests)

    assert outputs[0].cached_tokens == 144
    for steps, load in zip(rig.steps(), rig.stats().replicas, strict=True):
        chunks = [chunk for step in steps for chunk in step.chunks]
        assert any(start == 0 and size > 1 for start, size in chunks), "no fresh prefill"
        assert any(start and 1 < size <= SHORT_EXTENSION for start, size in chunks), "no short extension"
        assert any(start > 2 * STEP_TOKENS and size > SHORT_EXTENSION for start, size in chunks), "no long prefix"
        assert any(step.decoding and step.chunks for step in steps), "no mixed step"
        assert load.preemptions and load.cached_tokens
        assert load.running == load.waiting == load.kv_tokens_in_use == 0


@pytest.mark.parametrize("setup", CASES)
def test_logprobs_match_transformers(tiny, tmp_path, setup):
    kind, *layout = setup
    with start_rig(tiny(kind), tmp_path, *layout, max_step_tokens=STEP_TOKENS, kv_tokens=320) as rig:
        check_under_pressure(rig)


SAVED = ["v2", "llama3", "granite", "glm-4.7-flash", "kimi-k2.5", "mistral-small-4"]


@pytest.mark.parametrize("setup", [case("v3"), *(case(kind, full=True) for kind in SAVED)])
def test_a_checkpoint_saved_by_transformers_matches(tiny, tmp_path, setup):
    """It is one fp32 file, and its config has the newer spellings."""
    reference_model(str(tiny(*setup))).save_pretrained(tmp_path / "saved")
    assert "rope_parameters" in (tmp_path / "saved" / "config.json").read_text()
    with start_rig(tmp_path / "saved", tmp_path) as rig:
        rig.run((random_tokens(100, seed=0), sampled(5, prompt_logprobs=0)))
