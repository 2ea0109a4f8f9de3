"""`bench --endpoint`."""

import json
import subprocess

import pytest

from latentserve.launch.tools.bench.load import figures
from latentserve.launch.tools.bench.timeline import Timeline
from tests.serving.harness import ANSWER, COMMAND, DEADLINE, GREEDY, PROMPT

from .harness import error_of, latentserve, write_lines


def load(engine, tmp_path, *flags):
    """The results, and the prompt and output tokens that the server counted."""
    before = engine.stats()
    result = latentserve("bench", "--json", tmp_path / "out.json", f"--endpoint={engine.endpoint}", *flags)
    assert (result.returncode, result.stderr) == (0, "")
    assert max(map(len, result.stdout.splitlines())) <= 80
    after, results = engine.stats(), json.loads((tmp_path / "out.json").read_text())["results"]
    counted = after.prompt_tokens - before.prompt_tokens, after.generated_tokens - before.generated_tokens
    assert [results[name] * results["seconds"] for name in ("prompt_tok_s", "output_tok_s")] == pytest.approx(counted)
    return results, counted


def test_the_tokens_of_a_delta_share_its_wait():
    drafted = Timeline(start=0, end=1.4, deltas=[(1.0, 0, 1), (1.3, 0, 3), (1.4, 0, 1)], prompt_tokens=7)
    two_samples = Timeline(start=1, end=4, deltas=[(3.0, 0, 2), (3.5, 1, 1), (3.6, 0, 1), (4.0, 1, 1)], prompt_tokens=9)
    assert drafted.token_gaps() == pytest.approx([0.1] * 4)
    assert two_samples.token_gaps() == pytest.approx([0.6, 0.5])
    assert {name: value for name, value, _ in figures([drafted, two_samples])} == pytest.approx(
        {"seconds": 4, "requests_s": 0.5, "prompt_tok_s": 4, "output_tok_s": 2.5}
        | {"first_token_p50_ms": 1500, "first_token_p99_ms": 1990, "inter_token_p50_ms": 100}
        | {"inter_token_p99_ms": 595, "request_p50_ms": 2200, "request_p99_ms": 2984}
    )


def test_random_requests_at_a_rate(engine, tmp_path):
    results, counted = load(engine, tmp_path, "--rate=20", "--requests=20", "--prompt-tokens=30", "--output-tokens=2-4")
    assert counted[0] == 600 and 40 < counted[1] < 80
    assert results["seconds"] > 0.5  # load on the machine only makes it longer
    assert 0 < results["first_token_p50_ms"] < results["request_p50_ms"] and results["inter_token_p99_ms"] > 0


def test_no_more_are_open_than_the_concurrency(engine):
    flags = ["--concurrency=3", "--requests=9", "--prompt-tokens=4", "--output-tokens=40"]
    most = 0
    with subprocess.Popen([*COMMAND, "bench", "--endpoint", engine.endpoint, *flags], stdout=subprocess.PIPE) as bench:
        while bench.poll() is None:
            stats = engine.stats()
            most = max(most, stats.running + stats.waiting)
        assert bench.wait(DEADLINE) == 0 and most == 3


def test_prompts_from_a_file_run_to_their_end_or_to_a_given_length(engine, tmp_path):
    path = write_lines(tmp_path / "in.jsonl", [PROMPT, {"messages": [{"role": "user", "content": PROMPT}]}])
    whole = engine.generate(PROMPT, GREEDY)
    assert whole.text == ANSWER and load(engine, tmp_path, "--input", path)[1][1] == 2 * len(whole.token_ids)
    results, counted = load(engine, tmp_path, "--input", path, "--requests=5", "--output-tokens=1")
    assert counted[1] == 5 and "inter_token_p50_ms" not in results


def test_refused_requests_are_counted_and_fail_the_run(engine, tmp_path):
    path = write_lines(tmp_path / "in.jsonl", ["1", {"prompt": "2", "top_p": 7}])
    result = latentserve("bench", "--endpoint", engine.endpoint, "--input", path)
    assert "1 of 2 requests were refused. The first: line 2: top_p" in error_of(result)
    assert "output_tok_s" in result.stdout


@pytest.mark.parametrize(
    ("flags", "status", "reason"),
    [
        (["--prompt-tokens", "2000"], 1, "the server's context of 2048"),
        (["--prompt-tokens", "9-3"], 2, "a range like"),
        (["--rate", "1", "--concurrency", "1"], 2, "not allowed with"),
        (["--tp", "2"], 2, "unrecognized arguments: --tp"),
    ],
)
def test_bad_flags(engine, flags, status, reason):
    assert reason in error_of(latentserve("bench", "--endpoint", engine.endpoint, *flags), status)
