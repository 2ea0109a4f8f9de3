"""The KV cache through real processes. The rig holds each answer against transformers, and every slot
that its owner has not written holds NaN."""

import pytest

from .harness import case, random_tokens, sampled, start_rig

PAGE, STEP_TOKENS = 8, 128


@pytest.fixture(scope="module", params=[case("v3", 1), case("llama3", 1, full=True), case("v2", 2, full=True)])
def rig(request, tiny, tmp_path_factory):
    kind, tp = request.param
    options = {"page_size": PAGE, "max_step_tokens": STEP_TOKENS, "kv_tokens": 1024}
    with start_rig(tiny(kind), tmp_path_factory.mktemp("probes"), tp, **options) as rig:
        yield rig


@pytest.mark.parametrize("new", [3, 40], ids=["paged", "expanded"])
def test_one_batch_with_an_empty_a_short_and_a_long_prefix(rig, new):
    stem, prefixes = random_tokens(3 * STEP_TOKENS + PAGE, seed=new), [0, PAGE, 3 * STEP_TOKENS + PAGE]
    rig.run((stem, sampled(1)))
    rig.run(*((stem[:size] + random_tokens(new, seed=f"{new} after {size}"), sampled(3)) for size in prefixes))
    assert rig.steps()[0][0].chunks == [[size, new] for size in prefixes]


@pytest.mark.parametrize("pages", [1, 3])
def test_a_prompt_of_whole_pages_sent_twice(rig, pages):
    request = random_tokens(pages * PAGE, seed=f"{pages} pages"), sampled(4)
    (first,), (second,) = rig.run(request), rig.run(request)
    assert (first.cached_tokens, second.cached_tokens) == (0, (pages - 1) * PAGE)
    assert first.token_ids == second.token_ids


def test_a_later_turn_reuses_generated_tokens(rig):
    prompt = random_tokens(5, seed="turns")
    (answer,) = rig.run((prompt, sampled(3 * PAGE - 5)))
    (later,) = rig.run((prompt + answer.token_ids + [7, 8], sampled(3)))
    assert later.cached_tokens == 2 * PAGE  # the last token was never run, so its page is not full


def test_a_cached_prompt_is_still_scored_in_full(rig):
    prompt = random_tokens(300, seed="scored")
    rig.run((prompt, sampled(1)))
    rig.run((prompt, sampled(0, prompt_logprobs=2)))


def test_equal_prompts_in_one_batch_are_computed_once(rig):
    prompt = random_tokens(4 * PAGE + 1, seed="twins")
    rig.run(*((prompt, sampled(20, seed=seed)) for seed in range(3)))
    assert rig.steps()[0][0].chunks == [[0, len(prompt)], [len(prompt), 0], [len(prompt), 0]]


@pytest.mark.parametrize(
    "setup",  # tokens in a step, tokens in a page, prefix cache
    [
        case(1, 4, True, full=True),
        case(37, 16, False),
        case(45, 1, True),
        case(7, 16, True, full=True),
        case(33, 64, True, full=True),
        case(512, 256, False, full=True),
    ],
)
def test_any_chunk_and_page_size_with_the_cache_on_or_off(tiny, tmp_path, setup):
    step_tokens, page_size, cached = setup
    options = {"max_step_tokens": step_tokens, "page_size": page_size, "no_prefix_cache": not cached}
    with start_rig(tiny("v2"), tmp_path, **options) as rig:
        prompt = random_tokens(128, seed=0)
        (first,) = rig.run((prompt, sampled(5, prompt_logprobs=0)))
        assert len([step for step in rig.steps()[0] if step.chunks]) == -(-128 // step_tokens)
        (second,) = rig.run((prompt, sampled(5)))
    assert second.cached_tokens == (128 - page_size if cached else 0)
    assert first.token_ids == second.token_ids
