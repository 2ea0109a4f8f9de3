"""Priorities, fair shares and shared prompts, through a real engine."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from latentserve import Client

from .harness import ANSWER, ENDLESS, GREEDY, PROMPT, is_idle, replace, start_engine, wait_for

LONG = replace(ENDLESS, max_tokens=400, temperature=2.0, seed=1, n=3)  # one more than there are rows


@pytest.fixture(scope="module")
def engine():
    with start_engine(max_running=2, max_step_tokens=1024, page_size=64, kv_tokens=4096) as engine:
        yield engine


def tokens_of(deltas):
    return [[token for delta in deltas if delta.index == index for token in delta.token_ids] for index in range(LONG.n)]


@pytest.fixture(scope="module")
def expected(engine):
    return tokens_of(list(engine.stream(PROMPT, LONG)))


@pytest.mark.parametrize("who", ["urgent", pytest.param("another client", marks=pytest.mark.full)])
def test_a_request_starts_at_once_although_long_ones_have_every_row(engine, expected, who):
    before = engine.stats()
    with Client(engine.endpoint) as other:
        stream = engine.stream(PROMPT, LONG)
        deltas = [next(stream)]
        engine.pause()
        client, params = (engine, replace(GREEDY, priority=-1)) if who == "urgent" else (other, GREEDY)
        with ThreadPoolExecutor(1) as pool:
            answer = pool.submit(client.generate, PROMPT, params)
            wait_for(lambda: engine.stats().waiting == 2)
            engine.resume()
            assert answer.result().text == ANSWER
        deltas += stream
    assert tokens_of(deltas) == expected
    assert engine.stats().preemptions - before.preemptions == 1


def test_samples_compute_their_prompt_s_full_pages_once_and_a_salt_keeps_them_apart(engine):
    wait_for(lambda: is_idle(engine.stats()))
    prompt = [2 + index % 400 for index in range(257)]

    def computed(**fields):
        before = engine.stats()
        list(engine.stream(prompt, replace(GREEDY, max_tokens=2, **fields)))
        after = engine.stats()
        return after.prompt_tokens - after.cached_tokens - before.prompt_tokens + before.cached_tokens

    # Two rows: each later pair of samples computes the last token once.
    assert [computed(n=8), computed(cache_salt="a"), computed(cache_salt="a")] == [257 + 3, 257, 1]
