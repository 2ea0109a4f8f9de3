"""Checks that run on the CPU here, and on the GPU with CUDA graphs and NCCL."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file

from latentserve import RequestError
from tests.models.harness import assert_matches_reference, random_tokens, sampled
from tests.serving.harness import wait_for
from tests.tiny import write_tiny


def check(engine, folder, count=3, tokens=6):
    requests = [(random_tokens(40 + index, index), sampled(tokens, seed=index)) for index in range(count)]
    outputs = engine.generate_batch(*zip(*requests, strict=True))
    for request, output in zip(requests, outputs, strict=True):
        assert_matches_reference(folder, *request, output)
    return outputs


def check_ragged_steps(engine, folder):
    """A crowd; then a lone request, so that other replicas idle, with a mask and a second chunk after a prefix."""
    check(engine, folder, count=3, tokens=3)
    for request in (
        (random_tokens(engine.stats().max_model_len - 5, 0), sampled(2)),
        (random_tokens(3, 1), sampled(3, logprobs=0, allowed_token_ids=list(range(0, 200, 3)))),
    ):
        assert_matches_reference(folder, *request, engine.generate(*request))


def write_skewed(kind, folder):
    """Its router sends nearly every token to two experts that start on the first rank alone."""

    def skew(name, tensor):
        if name.endswith("e_score_correction_bias"):
            tensor.zero_()[2:4] = 1

    return write_tiny(
        kind, folder, edit=skew, **{"n_group": 1, "topk_group": 1} if kind == "v3" else {"n_routed_experts": 15}
    )


def check_rebalancing(engine, folder):
    before = check(engine, folder, count=12)
    skewed = engine.expert_load()
    assert skewed.imbalance >= 2
    with ThreadPoolExecutor(1) as pool:  # while serving
        running = pool.submit(check, engine, folder, 2, 30)
        wait_for(lambda: engine.stats().running)
        assert engine.rebalance_experts()
        running.result()
    engine.flush_cache()
    after = check(engine, folder, count=12)
    even = engine.expert_load()
    print(f"busiest rank over the mean: {skewed.imbalance:.2f}, then {even.imbalance:.2f}")
    assert even.imbalance <= 1.15
    assert [output.token_ids for output in after] == [output.token_ids for output in before]
    assert [sum(layer) for layer in even.groups] == [sum(layer) for layer in even.experts]


def tensors_of(folder):
    tensors = [item for file in sorted(folder.glob("*.safetensors")) for item in load_file(file).items()]
    random.Random(0).shuffle(tensors)
    return tensors


def check_new_weights(engine, old, new, per_call):
    check(engine, old)
    assert check(engine, old)[0].cached_tokens
    engine.update_weights(new)
    assert not check(engine, new)[0].cached_tokens
    tensors = tensors_of(old)
    for first in range(0, len(tensors), per_call):
        engine.update_weights(tensors[first : first + per_call])
    assert not check(engine, old)[0].cached_tokens


def check_sleep(engine, folder, tokens=60, while_asleep=lambda: None):
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(check, engine, folder, 2, tokens)
        wait_for(lambda: engine.stats().running)
        engine.sleep()
        engine.sleep()
        stats = engine.stats()
        assert stats.asleep and stats.waiting and not stats.kv_tokens_in_use and not stats.kv_tokens_cached
        with pytest.raises(RequestError, match="asleep"):
            engine.update_weights(folder)
        while_asleep()
        assert engine.stats().steps == stats.steps
        engine.wake()
        running.result()
    assert not engine.stats().asleep
