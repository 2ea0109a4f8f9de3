"""Routed experts against transformers' own choices, for engines on any device."""

import numpy as np

from tests.models.harness import assert_matches_reference, random_tokens, sampled
from tests.tiny.references import reference_logprobs, reference_model

# So small that prompts are chunked and requests preempted.
SIZES = {"max_running": 6, "max_step_tokens": 64, "kv_tokens": 192, "page_size": 16}


def reference_choices(folder, tokens):
    """[tokens, MoE layers, top-k], sorted: the integers among each router's outputs."""
    chosen = []

    def note(_router, _inputs, outputs):
        chosen.extend(each.numpy() for each in outputs if not each.is_floating_point())

    routers = [each for each in reference_model(str(folder)).modules() if type(each).__name__.endswith("Router")]
    hooks = [each.register_forward_hook(note) for each in routers]
    reference_logprobs(folder, tokens)
    for hook in hooks:
        hook.remove()
    return np.sort(np.stack(chosen, axis=1))


def assert_routed_as_reference(folder, prompt, output):
    wanted = reference_choices(folder, prompt + output.token_ids)[:-1]
    np.testing.assert_array_equal(np.sort(np.asarray(output.routed_experts)), wanted)
    assert output.routed_experts.shape == wanted.shape


def check_rollouts(engine, folder, seed=0):
    """For an engine of `SIZES`. At so high a temperature the shared noise decides, and many drafts are accepted."""
    before = engine.stats()
    stem = random_tokens(70, f"stem {seed}")
    assert engine.generate(stem, sampled(2)).routed_experts is None  # its pages serve requests that do ask
    cuts = [(70, 3), (40, 9), (0, 1), (0, 30), (64, 1)]
    prompts = [stem[:shared] + random_tokens(own, f"{own} {seed}") for shared, own in cuts]
    params = sampled(45, temperature=6.0, routed_experts=True, logprobs=0, n=len(before.replicas))
    outputs = engine.generate_batch(prompts, params)
    for prompt, output in zip(prompts, outputs, strict=True):
        for sample in output.samples:
            assert_matches_reference(folder, prompt, params, sample)
            assert_routed_as_reference(folder, prompt, sample)
    after = engine.stats()
    assert after.cached_tokens > before.cached_tokens and after.preemptions > before.preemptions
    assert all(
        new.generated_tokens > old.generated_tokens for new, old in zip(after.replicas, before.replicas, strict=True)
    )
