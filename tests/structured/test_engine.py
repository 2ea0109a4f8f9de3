"""Structured output through real processes."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
import torch

from latentserve import RequestError, SamplingParams
from latentserve.demo import CHECKPOINT
from tests.http.probes import FAILING_SEED, fail_masks
from tests.injection import injected
from tests.serving.harness import ANSWER, DEADLINE, GREEDY, PROMPT, is_idle, pid_of, replace, start_engine, wait_for

from .probes import delay_masks
from .scenario import PATTERN, SCHEMA, assert_fits, check_logprobs_through_a_kill, run_crowd

SMALL = {"kv_tokens": 256, "page_size": 4, "max_step_tokens": 48}
LONG = SamplingParams(regex="[a-z]{5}( [0-9]{2}){30}", temperature=2, seed=3, max_tokens=150)


@pytest.fixture(scope="module")
def engine():
    with injected(fail_masks, role="tokenizer"):
        engine = start_engine(draft_tokens=2, **SMALL)
    with engine:
        yield engine


def test_a_crowd_with_drafts(engine):
    run_crowd(engine, 24)
    assert engine.stats().mean_accepted_length > 1


@pytest.mark.full
def test_a_preempted_request_gets_what_it_gets_alone(engine):
    each = [replace(LONG, seed=seed) for seed in range(4)]
    before = engine.stats()
    outputs = engine.generate_batch([PROMPT] * 4, each)
    assert engine.stats().preemptions > before.preemptions
    for params, output in zip(each, outputs, strict=True):
        assert_fits(params, output)
    assert engine.generate(PROMPT, each[-1]).token_ids == outputs[-1].token_ids  # the youngest is preempted first


def test_greedy_takes_the_best_allowed_token_and_logprobs_stay_the_models_own(engine):
    from tokenizers import Tokenizer
    from transformers import AutoModelForCausalLM

    tokenizer = Tokenizer.from_file(str(CHECKPOINT / "tokenizer.json"))
    prompt = tokenizer.encode(PROMPT).ids
    output = engine.generate(prompt, SamplingParams(regex="[^o]*", temperature=0, max_tokens=8, logprobs=1))
    model = AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32).requires_grad_(False)
    rows = model(torch.tensor([prompt + output.token_ids[:-1]])).logits[0, len(prompt) - 1 :].log_softmax(1)
    allowed = [
        token for token in range(1, tokenizer.get_vocab_size()) if not {*tokenizer.decode([token])} & {*"o\ufffd"}
    ]
    assert output.token_ids == [allowed[at] for at in rows[:, allowed].argmax(1)]
    assert output.logprobs == pytest.approx(rows[range(len(rows)), output.token_ids].tolist(), abs=1e-3)
    assert list(output.top_logprobs[0]) == [tokenizer.token_to_id("one")]


def test_each_of_n_samples_has_its_own_place_in_the_grammar(engine):
    params = SamplingParams(json_schema=json.dumps(SCHEMA), n=4, temperature=3, seed=0, max_tokens=100)
    samples = engine.generate(PROMPT, params).samples
    for sample in samples:
        assert_fits(params, sample)
    assert len({sample.text for sample in samples}) == 4


def test_min_tokens_holds_until_the_grammar_allows_only_the_end(engine):
    eager = SamplingParams(regex="[0-9]{0,6}", temperature=0, max_tokens=20, logit_bias={1: 100})
    texts = [engine.generate(PROMPT, replace(eager, min_tokens=least)).text for least in (0, 3, 15)]
    assert list(map(len, texts)) == [0, 3, 6]


def test_a_matcher_that_fails_ends_only_its_request(engine):
    params = SamplingParams(regex=PATTERN, max_tokens=100)
    with ThreadPoolExecutor() as pool:
        others = [pool.submit(engine.generate, PROMPT, each) for each in (GREEDY, params)]
        with pytest.raises(RequestError, match=r"^regex: cannot be followed after 3 tokens") as failure:
            engine.generate(PROMPT, replace(params, seed=FAILING_SEED, n=2))
        assert failure.value.code == "failed" and others[0].result(DEADLINE).text == ANSWER
        assert_fits(params, others[1].result(DEADLINE))
    wait_for(lambda: is_idle(engine.stats()))


@pytest.mark.full
def test_others_go_on_while_a_grammar_is_found_too_costly(engine):
    known = SamplingParams(regex="[A-Z]", max_tokens=100)  # short, so that many fit into the second that it takes
    engine.generate(PROMPT, known)
    with ThreadPoolExecutor() as pool:
        costly, served = pool.submit(engine.generate, PROMPT, SamplingParams(regex="a?" * 100_000)), 0
        while not costly.done():
            assert_fits(known, engine.generate(PROMPT, known))
            served += 1
        with pytest.raises(RequestError, match=r"^regex: is too deeply nested or too large to compile"):
            costly.result()
    assert served > 4


@pytest.mark.full
@pytest.mark.parametrize(
    "layout",
    [{}, {"tp": 2}, {"dp": 2, "draft_tokens": 1}, {"tp": 2, "dp": 2, "moe_dispatch": "all-to-all", "draft_tokens": 2}],
    ids=str,
)
def test_every_layout_gives_the_same_tokens_also_across_a_restart(engine, layout):
    crowd, whole = run_crowd(engine, 24), engine.generate(PROMPT, LONG)
    with start_engine(max_restarts=1, **SMALL, **layout) as other:
        assert [out.token_ids for out in run_crowd(other, 24)] == [out.token_ids for out in crowd]
        victim = pid_of(other)
        stream = other.stream(PROMPT, LONG)
        deltas = [next(stream), next(stream)]
        os.kill(victim, signal.SIGKILL)
        assert [token for delta in (*deltas, *stream) for token in delta.token_ids] == whole.token_ids
        assert other.stats().restarts == 1


@pytest.mark.full
@pytest.mark.parametrize("layout", [{"tp": 2, "ep": 2, "moe_dispatch": "all-to-all"}, {"dp": 2}], ids=str)
def test_logprobs_match_transformers_with_drafts_and_overlap_through_a_kill(layout):
    overlap = {"two_batch_overlap": True, "overlap_min_tokens": 4}
    with start_engine(dtype="float32", draft_tokens=1, max_restarts=1, **SMALL, **overlap, **layout) as engine:
        check_logprobs_through_a_kill(engine)


@pytest.mark.full
@pytest.mark.parametrize("layout", [{}, {"tp": 2, "dp": 2, "draft_tokens": 2}], ids=str)
def test_late_masks_and_commands_in_mid_step_change_no_token(engine, layout, tmp_path):
    with injected(delay_masks, role="scheduler", log=tmp_path / "log"):
        other = start_engine(**SMALL, **layout)
    with other, ThreadPoolExecutor(1) as pool:
        crowd = pool.submit(run_crowd, other, 24)
        while not crowd.done():
            other.expert_load()
        assert [out.token_ids for out in crowd.result()] == [out.token_ids for out in run_crowd(engine, 24)]
    assert (tmp_path / "log").read_text().count("late") > 10


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
TASKS = {
    "Invent a person.": record(name=TEXT, age=WHOLE | {"minimum": 0, "maximum": 120}, married={"type": "boolean"}),
    "Is 'I loved this film' positive?": record(
        sentiment={"enum": ["positive", "negative", "neutral"]},
        confidence={"type": "number", "minimum": 0, "maximum": 1},
    ),
    "List some fruits.": record(fruits={"type": "array", "items": TEXT, "minItems": 2, "maxItems": 5}),
    "Plan a meeting.": record(
        day=TEXT | {"format": "date"}, room=TEXT | {"pattern": "^[A-Z][0-9]{2}$"}, note={"type": ["string", "null"]}
    ),
    "Give a trip between two cities.": record(start={"$ref": "#/$defs/city"}, end={"$ref": "#/$defs/city"})
    | {"$defs": {"city": record(city=TEXT, population={"anyOf": [WHOLE, {"type": "null"}]})}},
}


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_200_samples_of_a_real_model_validate():
    finished = 0
    with start_engine("HuggingFaceTB/SmolLM2-135M-Instruct", kv_tokens=16384) as engine:
        for seed, (task, schema) in enumerate(TASKS.items()):
            params = SamplingParams(json_schema=schema, n=40, temperature=1, seed=seed, max_tokens=256)
            for sample in engine.chat([{"role": "user", "content": f"{task} Answer in JSON."}], params).samples:
                if sample.finish_reason == "stop":
                    jsonschema.validate(json.loads(sample.text), schema, format_checker=jsonschema.FormatChecker())
                    finished += 1
    print(f"{finished} of 200 finished")
    assert finished >= 190
