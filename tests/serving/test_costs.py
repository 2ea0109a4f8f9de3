"""A costly request is refused, or waits and pays for itself. `make soak` measures how long its neighbours wait."""

from concurrent.futures import ThreadPoolExecutor

import msgpack
import psutil
import pytest

from latentserve import RequestError
from latentserve.runtime.tokenizer.inbox import MAX_UNREAD_BYTES
from tests.http.probes import wait_for_file
from tests.injection import injected

from .harness import ANSWER, DEADLINE, GREEDY, PROMPT, is_idle, pid_of, replace, start_engine, wait_for
from .wire import WireClient, joined

A = 66  # the token "a"
QUEUE = 4096
FULL_STOPS = ["a" * 1023 + "b", *(f"ab{at:03}".ljust(1024, "c") for at in range(255))]
BREAKING = "break"
GRAMMAR_BYTES = 32 << 20


def break_on_request():
    """A prompt's encoding, or the third token of a sample with the seed 13, raises. Logprobs and matchers weigh
    much more, and grammars have less room.
    """
    from latentserve.runtime.tokenizer import frontend, grammar_quota, grammars, heap
    from latentserve.runtime.tokenizer.sample import Sample
    from latentserve.runtime.tokenizer.text import TextCodec

    class Panic(BaseException):
        pass

    encode, add = TextCodec.encode, Sample.add

    def breaking_encode(codec, text, **options):
        if text.startswith(BREAKING):
            raise Panic
        return encode(codec, text, **options)

    def breaking_add(sample, *update):
        if sample._params.seed == 13 and sample.generated == 2:
            raise KeyError
        add(sample, *update)

    TextCodec.encode, Sample.add, frontend.LOGPROB_WEIGHT = breaking_encode, breaking_add, 100_000
    grammar_quota.MAX_GRAMMAR_BYTES = GRAMMAR_BYTES
    grammars.own_bytes = lambda matcher: 24 * heap.own_bytes(matcher)


@pytest.fixture(scope="module")
def running():
    with injected(break_on_request, role="tokenizer"):
        engine = start_engine(max_queue=QUEUE, kv_tokens=32768)
    with engine:
        yield engine


@pytest.fixture
def engine(running):
    yield running
    assert running.generate(PROMPT, GREEDY).text == ANSWER
    wait_for(lambda: is_idle(running.stats()))


@pytest.fixture
def wire(engine):
    with WireClient(engine.endpoint) as wire:
        yield wire


def process(engine, role):
    return psutil.Process(pid_of(engine, role))


def cpu_seconds(engine, work):
    tokenizer = process(engine, "tokenizer")
    before = sum(tokenizer.cpu_times()[:2])
    work()
    return sum(tokenizer.cpu_times()[:2]) - before


def test_stop_strings_that_nearly_match_cost_little_more_than_none(engine):
    params = replace(GREEDY, n=8, max_tokens=80, logit_bias={A: 100})

    def generate(stop):
        assert {each.text for each in engine.generate(PROMPT, replace(params, stop=stop)).samples} == {"a" * 80}

    assert cpu_seconds(engine, lambda: generate(FULL_STOPS)) < 0.3 + 3 * cpu_seconds(engine, lambda: generate(None))


def test_parameters_are_held_once_for_all_samples(engine, wire):
    roles = [process(engine, role) for role in ("tokenizer", "scheduler")]
    before = [each.memory_info().rss for each in roles]
    engine.pause()
    try:
        params = {"n": QUEUE, "stop": FULL_STOPS, "logit_bias": dict.fromkeys(range(512), 1)}
        request = wire.ask("Generate", prompt=PROMPT, params=params)
        wait_for(lambda: wire.stats()["waiting"] == QUEUE)
        assert all(each.memory_info().rss - rss < 32 << 20 for each, rss in zip(roles, before, strict=True))
        wire.abort(request)
        assert len(wire.result(request)) == QUEUE
    finally:
        engine.resume()


def test_each_caller_of_one_client_has_its_own_share_of_the_queue(engine, wire):
    engine.pause()
    try:
        sizes = [("a", QUEUE), ("a", 1), ("b", 1)]
        requests = [wire.ask("Generate", prompt="1", params={"n": n}, caller=caller) for caller, n in sizes]
        assert wire.stats()["waiting"] == QUEUE + 1
        assert list(map(wire.is_open, requests)) == [True, False, True]
        for request in requests:
            wire.abort(request)
    finally:
        engine.resume()


def test_logprobs_that_gather_are_charged_and_streamed_ones_are_not(engine):
    params = replace(GREEDY, max_tokens=20, ignore_eos=True, logprobs=128)
    with pytest.raises(RequestError, match=r"^queue: .*logprobs"):
        engine.generate(PROMPT, params)
    with pytest.raises(RequestError, match=r"^request: .*logprobs"):
        engine.generate([A] * 20, replace(GREEDY, prompt_logprobs=128))
    assert len(list(engine.stream(PROMPT, params))) == 20
    assert len(engine.generate(PROMPT, replace(params, max_tokens=10)).top_logprobs) == 10  # all was given back


def with_extra(request_id, packed):
    messages = [{"role": "user", "content": "7", "extra": None}]
    return msgpack.packb({"type": "Generate", "id": request_id, "messages": messages})[:-1] + packed


def test_deep_nesting_ends_no_process(wire):
    depths = range(900, 1010, 2)
    for depth in depths:
        wire.socket.send(with_extra(depth, b"\x91" * depth + b"\xc0"))
    replies = []
    while len(replies) < len(depths):
        replies += msgpack.unpackb(wire.socket.recv())
    assert all(reply.get("text") == "seven" or "nested" in reply.get("reason", "nested") for reply in replies), replies
    assert "nested too deeply" in next(reply["reason"] for reply in replies if reply["type"] == "Refused")


def test_millions_of_values_are_refused_before_they_are_made(engine, wire):
    tokenizer = process(engine, "tokenizer")
    before = tokenizer.memory_info().rss
    for packed in (
        b"\xdd" + (10**7).to_bytes(4) + b"\x90" * 10**7,
        b"\xdc\x03\xe8" + (b"\xdc\x03\xe8" + b"\x80" * 1000) * 1000,
    ):
        wire.socket.send(with_extra(5, packed))
        while not (replies := msgpack.unpackb(wire.socket.recv())):
            assert tokenizer.memory_info().rss - before < 100 << 20
        assert [(reply["id"], reply["code"], reply["field"]) for reply in replies] == [(5, "too_large", "frame")]


def test_a_long_prompt_of_ids_is_not_counted_but_keeps_the_limit_on_values(wire):
    def ending(prompt):
        [reply] = wire.result(
            wire.ask("Generate", prompt=prompt, params={"max_tokens": 1, "truncate_prompt_tokens": 2})
        )
        return reply.get("finish_reason") or reply["reason"]

    assert ending([A] * 1_100_000) in ("length", "stop") and "2097152 values" in ending([A] * 2_100_000)
    assert ending([[]] * 1_100_000).startswith("prompt: Expected `int`")  # a count would have found too many arrays


def test_a_pattern_of_open_brackets_is_read_once(engine):
    schema = {"type": "string", "pattern": "^(?=a)" + "[" * 250_000}  # a scan for each would outlast any deadline
    with pytest.raises(RequestError, match=r"^json_schema: "):
        engine.generate(PROMPT, replace(GREEDY, json_schema=schema), timeout=DEADLINE)


def test_an_unforeseen_error_fails_one_request(engine):
    for prompt, seed in ((BREAKING, 0), (BREAKING * 2000, 0), (PROMPT, 13)):
        with pytest.raises(RequestError, match=r"^request: the server failed on it") as failure:
            engine.generate(prompt, replace(GREEDY, seed=seed, n=2))
        assert failure.value.code == "failed"


def test_a_key_that_json_lacks_is_refused(engine):
    tool = {"type": "function", "function": {"name": "f", "strict": True, "parameters": {None: 1}}}
    with pytest.raises(RequestError, match=r"^body: is not JSON"):
        engine.chat([{"role": "user", "content": "1"}], tools=[tool])


def test_half_a_surrogate_pair_is_named(engine, wire):
    with pytest.raises(RequestError, match=r"^messages: holds half a surrogate pair"):
        engine.chat([{"role": "user", "content": "a\ud83d"}])
    wire.socket.send(msgpack.packb({"type": "Generate", "id": 3, "prompt": "a\ud83d"}, unicode_errors="surrogatepass"))
    [reply] = msgpack.unpackb(wire.socket.recv())
    assert reply["id"] == 3 and "half a surrogate pair" in reply["reason"]


def test_a_cheap_grammar_is_compiled_ahead_of_costly_ones_also_of_its_own_caller(wire):
    costly = [wire.ask("Generate", prompt="1", params={"regex": "a?" * (100_000 + at)}) for at in range(8)]
    cheap = wire.ask("Generate", prompt="1", params={"regex": "new"})
    assert joined(wire.result(cheap), "text") == "new"
    assert sum(map(wire.is_open, costly)) >= 6
    for request in costly:
        wire.abort(request)


@pytest.mark.full
def test_a_cheap_grammars_masks_do_not_wait_for_a_costly_ones(wire):
    params = {"grammar": "start: s\ns: s s | /[a-z ]/", "n": 4, "logit_bias": {A: 100}}
    costly = wire.ask("Generate", prompt="1", params=params, stream=True)
    while len(wire.replies[costly]) < 4 * 230:
        wire.receive()
    cheap = wire.ask("Generate", prompt="1", params={"regex": "a{60}", "logit_bias": {A: 100}})
    assert joined(wire.result(cheap), "text") == "a" * 60
    assert len(wire.replies[costly]) < 4 * (230 + 40)  # in step with it, they would have gained 60 each


@pytest.mark.full
def test_a_compiled_grammar_is_charged_once_to_each_caller_that_has_it_in_use(engine, wire):
    def is_taken(variant, caller="a"):
        grammar = "start: ONE\nONE: " + " | ".join(f'"{at}"' for at in range(variant, 25_000))  # about 4 MiB
        requests.append(wire.ask("Generate", prompt="1", params={"grammar": grammar}, caller=caller))
        waiting = sum(map(wire.is_open, requests))
        wait_for(lambda: wire.stats()["waiting"] == waiting or not wire.is_open(requests[-1]))
        return wire.is_open(requests[-1])

    for _ in range(2):  # all is given back
        requests = []
        engine.pause()
        try:
            assert all(is_taken(0) for _ in range(20))
            assert next(variant for variant in range(1, 16) if not is_taken(variant)) > 4
            [refusal] = wire.result(requests.pop())
            assert refusal["code"] == "busy" and "bytes of grammars" in refusal["reason"]
            assert is_taken(0, caller="b")
            for request in requests:
                wire.abort(request)
            assert {wire.result(request)[-1]["finish_reason"] for request in requests} == {"abort"}
        finally:
            engine.resume()


@pytest.mark.full
def test_matchers_that_can_never_fit_are_too_large(engine):
    wide = {"type": "object", "properties": {f"p{at}": {"enum": [1]} for at in range(512)}}  # 0.03 MiB a matcher
    params = replace(GREEDY, json_schema=wide, max_tokens=6, logit_bias={ord("}") - ord("a") + A: -100})
    with pytest.raises(RequestError, match=r"^json_schema: the matchers") as refusal:
        engine.generate(PROMPT, replace(params, n=64))
    assert refusal.value.code == "too_large"
    assert len(engine.generate(PROMPT, params).token_ids) == 6  # all was given back


@pytest.mark.full
def test_lexers_that_grow_past_the_limit_end_their_caller_s_answers_and_no_other(wire):
    def ask(regex, caller):
        params = {"regex": regex, "max_tokens": 250, "temperature": 100, "seed": 1}
        params["allowed_token_ids"] = list(range(A, A + 26))
        return wire.ask("Generate", prompt="1", params=params, caller=caller)

    growing = [ask(f"(?s:.*)[a-m](?s:.{{{400 + at}}})#", "a") for at in range(8)]  # over 10 MiB each
    others = [ask(f"[a-z]{{{300 + at}}}", "b") for at in range(8)]
    ends = [wire.result(request)[-1] for request in growing]
    refusals = [end for end in ends if "finish_reason" not in end]
    assert 0 < len(refusals) < len(ends)
    assert all(end["code"] == "too_large" and "lexers" in end["reason"] for end in refusals)
    assert [wire.result(request)[-1]["finish_reason"] for request in others] == ["length"] * 8


@pytest.mark.full
def test_frames_before_the_engine_is_ready_are_held_up_to_a_limit(tmp_path):
    endpoint, size = f"ipc://{tmp_path}/clients", 20 << 20
    with injected(wait_for_file, path=tmp_path / "go"), ThreadPoolExecutor() as pool:
        starting = pool.submit(start_engine, endpoint=endpoint)
        with WireClient(endpoint) as flood, WireClient(endpoint) as other:
            try:
                requests = [flood.ask("Generate", prompt="1" * size) for _ in range(20)]
                assert flood.result(requests[-1])[0]["code"] == "busy"
                assert sum(map(flood.is_open, requests)) == MAX_UNREAD_BYTES // size
                early = other.ask("Generate", prompt=PROMPT, params={"temperature": 0})
            finally:
                (tmp_path / "go").touch()
            with starting.result():
                assert joined(other.result(early), "text") == ANSWER
                assert all(flood.result(request)[0]["type"] == "Refused" for request in requests)
