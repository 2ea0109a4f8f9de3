"""Aborts between any two steps of a real engine. The rig fails on a second message for one request."""

import pytest

from .harness import case, random_tokens, sampled, start_rig


@pytest.mark.full
@pytest.mark.parametrize("setup", [case(1), case(2)])
def test_abort_after_every_step(tiny, tmp_path, setup):
    """The victim is queued, prefills in chunks, decodes, is preempted, resumes and finishes."""
    with start_rig(tiny("v3"), tmp_path, *setup, page_size=4, max_step_tokens=8, kv_tokens=48) as rig:

        def pair(seed):
            stem = random_tokens(17, seed)
            return (stem, sampled(14, seed=1)), (stem + random_tokens(12, seed + 1000), sampled(10, seed=2))

        rig.run(*pair(seed=-1))
        steps, endings, stats = len(rig.steps()[0]), set(), rig.stats()
        assert stats.preemptions and not stats.kv_tokens_in_use
        for step in range(steps + 1):
            with rig.paused(then=step):
                neighbour, victim = (rig.submit(*request) for request in pair(seed=step))
            if step == steps:
                rig.result(victim)
            waiting = rig.stats().waiting
            rig.abort(victim)
            rig.abort(victim)
            output = rig.result(victim)
            endings.add((output.finish_reason, "waiting" if waiting else "seated", bool(output.token_ids)))
            rig.resume()
            assert rig.result(neighbour).finish_reason == "length"
            stats = rig.stats()
            assert stats.running == stats.waiting == stats.kv_tokens_in_use == 0
    aborts = {("abort", place, answering) for place in ("waiting", "seated") for answering in (False, True)}
    assert endings == aborts | {("length", "seated", True)}
