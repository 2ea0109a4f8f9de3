"""Updates, sleep and routing replay for models with per-request state, whose snapshots must go with the pages."""

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from latentserve import WeightSender
from tests.models.harness import TOLERANCE, assert_matches_reference, case, random_tokens, sampled
from tests.serving.harness import start_engine
from tests.stateful.tiny import SHORT_GROUPS, write_stateful
from tests.tiny import reference_logprobs, reference_model

from .replay import reference_choices

PROMPT = random_tokens(45, "stateful")


def write(kind, folder, seed):
    write_stateful(kind, folder, seed, **SHORT_GROUPS if kind.startswith("v4") else {})
    tensors = load_file(folder / "model.safetensors")
    for name, table in tensors.items():
        if name.endswith("tid2eid"):  # no id names an expert twice
            table[:, 1] = (table[:, 0] + 1 + table[:, 1] % 7) % 8
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def assert_routed(folder, tokens, routed_experts, part=slice(None)):
    np.testing.assert_array_equal(np.sort(routed_experts)[part], reference_choices(folder, tokens[:-1])[part])


def check_turns(engine, folder):
    """The first finds no snapshot, though the same prompt has run before. The second finds the first's."""
    params = sampled(12, temperature=6.0, routed_experts=True, n=2)
    for prompt, cached in (PROMPT, 0), ([*PROMPT, 5, 6], 40):
        output = engine.generate(prompt, params)
        assert output.cached_tokens == cached
        for sample in output.samples:
            assert_matches_reference(folder, prompt, params, sample)
            assert_routed(folder, prompt + sample.token_ids, np.asarray(sample.routed_experts))


def check_stream(engine, folder, update):
    """A running request's state is computed again with the weights of `folder`."""
    deltas = []
    for delta in engine.stream(PROMPT, sampled(900, temperature=6.0, routed_experts=True), request_id="r"):
        deltas.append(delta)
        if len(deltas) == 3:
            update()
        elif len(deltas) > 3 and sum(bool(each.weight_versions) for each in deltas[:-10]) == 2:
            engine.abort("r")
    tokens = PROMPT + [token for delta in deltas for token in delta.token_ids]
    [at] = [at for delta in deltas[1:] for at, _ in delta.weight_versions]
    first = len(PROMPT) + at
    wanted = reference_logprobs(folder, tokens)[range(first - 1, len(tokens) - 1), tokens[first:]]
    logprobs = [logprob for delta in deltas for logprob in delta.logprobs]
    assert logprobs[at:] == pytest.approx(wanted.tolist(), abs=TOLERANCE)
    assert_routed(folder, tokens, np.concatenate([each.routed_experts for each in deltas]), slice(first - 1, None))


@pytest.mark.full
@pytest.mark.parametrize("setup", [case("kimi-linear", 1, 0), case("v4-dspark", 1, 2), case("glm-5.3-flash", 2, 2)])
def test_no_state_outlives_an_update_or_a_sleep(tmp_path, setup):
    kind, tp, drafts = setup
    old, new = (write(kind, tmp_path / str(seed), seed) for seed in (0, 1))
    tensors = {folder: reference_model(str(folder)).state_dict() for folder in (old, new)}
    options = {"tp": tp, "draft_tokens": drafts, "page_size": 8, "kv_tokens": 1024, "return_routed_experts": True}
    with start_engine(old, **options) as engine, WeightSender(engine, bucket_bytes=2000) as sender:
        check_turns(engine, old)
        sender.send(tensors[new])
        check_turns(engine, new)
        engine.sleep(weights="keep")
        engine.wake()
        check_turns(engine, new)

        def drop_and_send():
            engine.sleep(weights="drop")
            engine.wake(cache=False)
            sender.send(tensors[old])
            engine.wake()

        check_stream(engine, old, drop_and_send)
        check_stream(engine, new, lambda: engine.update_weights(new))
