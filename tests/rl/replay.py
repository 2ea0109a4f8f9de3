"""Routed experts and processed logprobs against transformers, for engines on any device."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import generation

from tests.models.harness import TOLERANCE, assert_matches_reference, random_tokens, sampled
from tests.serving.harness import wait_for
from tests.tiny.references import reference_logprobs, reference_model

# So small that prompts are chunked and requests preempted.
SIZES = {"max_running": 6, "max_step_tokens": 64, "kv_tokens": 192, "page_size": 16}


def router_calls(folder, tokens):
    """Each MoE layer's router in transformers, and its outputs."""
    calls = []
    routers = [each for each in reference_model(str(folder)).modules() if type(each).__name__.endswith("Router")]
    hooks = [each.register_forward_hook(lambda router, _, outputs: calls.append((router, outputs))) for each in routers]
    reference_logprobs(folder, tokens)
    for hook in hooks:
        hook.remove()
    return calls


def reference_choices(folder, tokens):
    """[tokens, MoE layers, top-k], sorted: the integers among each router's outputs."""
    chosen = [each for _, outputs in router_calls(folder, tokens) for each in outputs if not each.is_floating_point()]
    return np.sort(np.stack(chosen, axis=1))


def assert_routed_as_reference(folder, prompt, output):
    wanted = reference_choices(folder, prompt + output.token_ids)[:-1]
    np.testing.assert_array_equal(np.sort(np.asarray(output.routed_experts)), wanted)
    assert output.routed_experts.shape == wanted.shape


def generate_together(engine, prompts, params):
    """None starts before all have come: a slow client's requests would run one by one, and not be preempted."""
    engine.pause()
    with ThreadPoolExecutor(1) as pool:
        outputs = pool.submit(engine.generate_batch, prompts, params)
        try:
            wait_for(lambda: outputs.done() or engine.stats().waiting == len(prompts) * params.n)
        finally:
            engine.resume()
    return outputs.result()


def check_rollouts(engine, folder, seed=0):
    """For an engine of `SIZES`. At so high a temperature the shared noise decides, and many drafts are accepted."""
    before = engine.stats()
    stem = random_tokens(70, f"stem {seed}")
    assert engine.generate(stem, sampled(2)).routed_experts is None  # its pages serve requests that do ask
    cuts = [(70, 3), (40, 9), (0, 1), (0, 30), (64, 1)]
    prompts = [stem[:shared] + random_tokens(own, f"{own} {seed}") for shared, own in cuts]
    params = sampled(45, temperature=6.0, routed_experts=True, logprobs=0, n=len(before.replicas))
    outputs = generate_together(engine, prompts, params)
    for prompt, output in zip(prompts, outputs, strict=True):
        for sample in output.samples:
            assert_matches_reference(folder, prompt, params, sample)
            assert_routed_as_reference(folder, prompt, sample)
    after = engine.stats()
    assert after.cached_tokens > before.cached_tokens and after.preemptions > before.preemptions
    assert all(
        new.generated_tokens > old.generated_tokens for new, old in zip(after.replicas, before.replicas, strict=True)
    )


def check_logprobs(engine, folder):
    """One batch has all three kinds, and enough samples for TP ranks to deal them out."""
    prompt = random_tokens(9, "logprobs")
    heat = [generation.RepetitionPenaltyLogitsProcessor(1.3), generation.TemperatureLogitsWarper(1.7)]
    filters = [generation.TopKLogitsWarper(30), generation.TopPLogitsWarper(0.7), generation.MinPLogitsWarper(0.05)]
    processors = {None: [], "temperature": heat, "filters": heat + filters}
    fields = {"repetition_penalty": 1.3, "temperature": 1.7, "top_k": 30, "top_p": 0.7, "min_p": 0.05}
    params = [sampled(6, n=6, logprobs=32, logprobs_after=after, **fields) for after in processors]
    outputs = engine.generate_batch([prompt] * len(params), params)
    for output, steps in zip(outputs, processors.values(), strict=True):
        assert [each.token_ids for each in output.samples] == [each.token_ids for each in outputs[0].samples]
        for sample in output.samples:
            tokens = prompt + sample.token_ids
            logits = reference_model(str(folder))(torch.tensor([tokens])).logits.detach()
            for at, (logprob, top) in enumerate(zip(sample.logprobs, sample.top_logprobs, strict=True), len(prompt)):
                scores = generation.LogitsProcessorList(steps)(torch.tensor([tokens[:at]]), logits[:, at - 1])
                wanted = scores[0].log_softmax(0)
                assert logprob == pytest.approx(wanted[tokens[at]].item(), abs=TOLERANCE)
                assert len(top) == min(32, wanted.isfinite().sum())
                assert list(top.values()) == pytest.approx(wanted[list(top)].tolist(), abs=TOLERANCE)


def check_embeds(engine, folder):
    """For an engine of `SIZES`: prompts that no table has, some of which begin alike, beside one of token ids."""
    model, before = reference_model(str(folder)), engine.stats()
    table = model.get_input_embeddings().weight.detach()
    stem, rest = table.std() * torch.randn(2, 72, table.shape[1], generator=torch.Generator().manual_seed(0))
    ids = random_tokens(20, "embeds")
    prompts = [
        stem,
        torch.cat([stem[:40], rest[:9]]),
        rest.bfloat16(),
        rest[:1].half().numpy(),
        stem[1:34].double(),
        ids,
    ]
    params = sampled(45, temperature=6.0, logprobs=0, repetition_penalty=1.2, n=len(before.replicas))
    outputs = generate_together(engine, prompts, params)
    for prompt, output in zip([*prompts[:-1], table[ids]], outputs, strict=True):
        for sample in output.samples:
            embeds = torch.cat([torch.as_tensor(prompt).float(), table[sample.token_ids[:-1]]])
            wanted = model(inputs_embeds=embeds[None]).logits[0, len(prompt) - 1 :].log_softmax(1)
            assert sample.prompt_tokens == len(prompt)
            assert sample.logprobs == pytest.approx(wanted[range(45), sample.token_ids].tolist(), abs=TOLERANCE)
    after = engine.stats()
    assert after.cached_tokens > before.cached_tokens and after.preemptions > before.preemptions


def check_forks(engine, folder, routed_experts=True):
    """Prompts that end inside a page, at its end, and in a later chunk. Samples differ from their first token on."""
    params = sampled(20, n=4, temperature=6.0, frequency_penalty=0.5, routed_experts=routed_experts)
    for length in 21, 32, 70:
        prompt = random_tokens(length, f"fork {length}")
        before = engine.stats().cached_tokens
        samples = engine.generate(prompt, params).samples
        assert engine.stats().cached_tokens - before > sum(sample.cached_tokens for sample in samples), "none forked"
        assert len({sample.token_ids[0] for sample in samples}) > 1
        for sample in samples:
            assert_matches_reference(folder, prompt, params, sample)
            if routed_experts:
                assert_routed_as_reference(folder, prompt, sample)
