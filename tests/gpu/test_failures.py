"""Failures on the GPU: a rank that stops inside NCCL's collectives, and logits that are not finite."""

import shutil
import signal

import pytest
from safetensors.torch import load_file, save_file

from latentserve import Engine, RequestError
from latentserve.demo import CHECKPOINT
from tests.serving.harness import ANSWER, ENDLESS, GREEDY, PROMPT, pid_of, replace, stream_through_signal

pytestmark = pytest.mark.gpu

SIZES = {"max_running": 4, "max_step_tokens": 16, "kv_tokens": 4096}
NAN_TOKEN = 500


def test_a_stopped_rank_is_named_and_replaced_and_no_bit_changes(caplog):
    params = replace(ENDLESS, max_tokens=160, temperature=2.0, seed=1, logprobs=0)
    options = {"tp": 2, "share_gpu": True, "deterministic": True, "max_restarts": 1, "step_timeout": 6}
    with Engine("demo", device="cuda", **options, **SIZES) as engine:
        expected = engine.generate(PROMPT, params)
        pid = pid_of(engine, rank=1)
        deltas = stream_through_signal(engine, params, pid, signal.SIGSTOP)
        assert engine.stats().restarts == 1
    assert f"worker 1 (pid {pid}) is stopped by a signal: step" in caplog.text
    assert [token for delta in deltas for token in delta.token_ids] == expected.token_ids
    assert [logprob for delta in deltas for logprob in delta.logprobs] == expected.logprobs


def test_nan_fails_its_own_request_alone(tmp_path):
    folder, tensors = shutil.copytree(CHECKPOINT, tmp_path / "demo"), load_file(CHECKPOINT / "model.safetensors")
    tensors["model.embed_tokens.weight"][NAN_TOKEN] = float("nan")
    save_file(tensors, folder / "model.safetensors")
    with Engine(folder, device="cuda", quiet=True, **SIZES) as engine:
        bystander = engine.stream(PROMPT, ENDLESS)
        text = next(bystander).text
        with pytest.raises(RequestError, match=r"^logits: .*NaN"):
            engine.generate([9, NAN_TOKEN, *[9] * 30], replace(GREEDY, temperature=1.0, top_p=0.9))
        assert (text + "".join(delta.text for delta in bystander)).startswith(ANSWER)
        assert engine.generate(PROMPT, GREEDY).text == ANSWER
