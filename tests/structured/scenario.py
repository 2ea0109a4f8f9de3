"""Requests with grammars among plain ones, for the demo model in any layout and on any device."""

import json
import os
import random
import re
import signal
from concurrent.futures import ThreadPoolExecutor

from tokenizers import Tokenizer

from latentserve import SamplingParams
from latentserve.demo import CHECKPOINT, draw_number, in_words
from tests.models.harness import assert_matches_reference
from tests.serving.harness import pid_of, wait_for

PATTERN = r"[A-Z]{2}-[0-9]{3}( (red|green|語)){3,9}"
SCHEMA = {
    "type": "object",
    "properties": {"word": {"type": "string", "maxLength": 12}, "n": {"type": "integer", "minimum": 5, "maximum": 70}},
    "required": ["word", "n"],
    "additionalProperties": False,
}
SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 2.0, "logprobs": 2},
    {"temperature": 3.0, "top_k": 4, "top_p": 0.8, "min_p": 0.01},
    {"temperature": 1.0, "top_k": 300, "repetition_penalty": 1.5, "frequency_penalty": 1.0, "min_tokens": 2},
]


def assert_fits(params, output):
    assert output.finish_reason == "stop", output
    if params.regex:
        assert re.fullmatch(params.regex, output.text), output.text
    else:
        value = json.loads(output.text)
        assert list(value) == ["word", "n"] and len(value["word"]) <= 12 and value["n"] in range(5, 71), value


def run_crowd(engine, count):
    """A third of the requests are plain, and a third have a grammar that the right answer fits."""
    rng, requests = random.Random(0), []
    for index in range(count):
        number, fields = draw_number(rng, held_out=True), {"temperature": 0}
        if index % 3 == 1:
            fields["regex"] = "[a-z -]+"
        elif index % 3 == 2:
            fields = SAMPLINGS[index // 6 % 4] | ({"regex": PATTERN} if index % 2 else {"json_schema": SCHEMA})
        requests.append((number, SamplingParams(max_tokens=120, seed=index, **fields)))
    outputs = engine.generate_batch([str(number) for number, _ in requests], [params for _, params in requests])
    for index, ((number, params), output) in enumerate(zip(requests, outputs, strict=True)):
        if index % 3 == 2:
            assert_fits(params, output)
        else:
            assert output.text == in_words(number), (index, number)
    return outputs


def check_logprobs_through_a_kill(engine):
    """Two grammars that the model's own answers do not fit, and a plain request. Rank 1 dies while they run."""
    tokenizer = Tokenizer.from_file(str(CHECKPOINT / "tokenizer.json"))
    prompts = [tokenizer.encode(number).ids for number in ("1234", "987654", "50")]
    fields = [{"regex": PATTERN}, {"regex": "[0-9]{12}"}, {"ignore_eos": True, "max_tokens": 24}]
    params = [SamplingParams(**{"max_tokens": 120, "seed": 1, "logprobs": 2} | each) for each in fields]
    with ThreadPoolExecutor(1) as pool:
        victim = pid_of(engine, rank=1)
        running = pool.submit(engine.generate_batch, prompts, params)
        wait_for(lambda: engine.stats().generated_tokens > 3)
        os.kill(victim, signal.SIGKILL)
        outputs = running.result()
    assert engine.stats().restarts == 1, "the answers ended before the kill"
    for prompt, each, output in zip(prompts, params, outputs, strict=True):
        assert_matches_reference(CHECKPOINT, prompt, each, output)
        if each.regex:
            assert_fits(each, output)
