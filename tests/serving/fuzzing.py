"""Seeded frames: requests with every field, mostly right, and then damaged in their values or their bytes."""

import math

import msgpack

NUMBERS = [0, 1, 2, 3, -1, -2, 128, 364, 511, 512, 4096, 2**31 - 1, 2**31, 2**63 - 1, 2**64 - 1, -(2**63)]
NUMBERS += [0.5, 5e-324, 1e-40, 1e39, 100.0, 1000.0, math.nan, math.inf]
TEXTS = ["", " ", "a", "12", "語😀", "\0", "\\", "(", "{", "{}", "%json", "<think>", "</think>", "<|end|>", "a" * 9000]
KEYS = ["role", "content", "type", "function", "name", "tool_calls", "arguments", "properties", "$ref", "pattern", "x"]
SCHEMAS = [
    {},
    {"type": "string", "format": "url", "maxLength": 9},
    {"type": "object", "properties": {"a": {"type": "string", "pattern": "^(?!-)(?=.*a)[a-]+$"}}, "required": ["a"]},
    {"anyOf": [{"$ref": "#/$defs/a"}, {"enum": [1, "a"]}], "$defs": {"a": {"items": {"minimum": 1}}}, "x-guidance": {}},
]
TOOL = {"type": "function", "function": {"name": "f", "strict": True, "parameters": SCHEMAS[2]}}
CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
PARAMS = {
    "temperature": [0, 1e-30, 1000],
    "top_p": [1e-300, 0.5],
    "top_k": [-1, 1, 600],
    "min_p": [1e-320, 1],
    "seed": [-(2**63), 2**64 - 1],
    "n": [2, 3],
    "stop": ["e", ["a", "ab", "語"]],
    "stop_token_ids": [[], [1, 300], list(range(512))],
    "ignore_eos": [True],
    "min_tokens": [1, 3],
    "frequency_penalty": [-2],
    "presence_penalty": [2],
    "repetition_penalty": [0.01, 100],
    "logit_bias": [{}, {0: 100, 511: 100}],
    "logprobs": [0, 128],
    "prompt_logprobs": [0, 2],
    "priority": [-(2**63), 2**63 - 1],
    "cache_salt": ["語"],
    "logprobs_after": ["temperature", "filters"],
    "routed_experts": [True],
    "allowed_token_ids": [[1], [511, 0], [70, 71]],
    "bad_words": [[], [" "], ["one", "a b c", "<|end|>"]],
    "skip_special_tokens": [False],
    "include_stop_str_in_output": [True],
    "truncate_prompt_tokens": [-1, 1],
    "thinking_token_budget": [0, 1],
    "json_schema": [*SCHEMAS, "true"],
    "regex": ["", "[a-c]+", "(?s).*"],
    "grammar": ['start: "a" | <|end|>', "start: /a*/ <[300]>", '{"grammars": [{"lark_grammar": "start: /a/"}]}'],
}
ANSWER_FORM = {
    "opened": [True],
    "continues": [True],
    "calls": ["Kimi-K2", "DeepSeek", "Granite-3"],
    "tools": [["f"]],
    "max_calls": [1],
    "fallback": ['start: "b"'],
}
BODY = {
    "tools": [[TOOL]],
    "tool_choice": ["required", "none", TOOL],
    "response_format": [{"type": "json_object"}, {"type": "json_schema", "json_schema": {"schema": SCHEMAS[3]}}],
    "chat_template_kwargs": [{"thinking": True}],
    "reasoning_effort": ["none"],
    "continue_final_message": [True],
    "structured_outputs": [{"choice": ["a", ""]}, {"grammar": 'root ::= "a"'}],
    "logit_bias": [{"7": 1}],
    "echo": [True],
}
MESSAGES = [
    {"role": "system", "content": "a"},
    {"role": "user", "content": [{"type": "text", "text": "12"}]},
    {"role": "assistant", "content": "<think>a", "prefix": True},
    {"role": "assistant", "content": None, "reasoning": "a", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": "1"},
]


def _some(rng, choices, most):
    return {name: rng.choice(choices[name]) for name in rng.sample(sorted(choices), rng.randint(0, most))}


def _anything(rng, depth=2):
    kind = rng.randrange(7 if depth else 4)
    if kind < 4:
        odd = [None, True, False, b"\xff", msgpack.ExtType(3, b"a"), msgpack.Timestamp(2**40)]
        return rng.choice((NUMBERS, NUMBERS, TEXTS, odd)[kind])
    if kind == 4:
        return [_anything(rng, depth - 1) for _ in range(rng.randrange(3))]
    if kind == 5:
        return {rng.choice([*KEYS, 1, (1,), None]): _anything(rng, depth - 1) for _ in range(rng.randrange(3))}
    return f"NEST{rng.choice([30, 200, 330, 490, rng.randrange(900, 1000), 5000]):04}"


def _damaged(rng, value):
    """With one value replaced or added, at any depth."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.04:
        return _anything(rng)
    if isinstance(value, dict):
        [key] = rng.choices([*value, rng.choice(KEYS)], [*(min(len(str(each)), 200) for each in value.values()), 5])
        return value | {key: _damaged(rng, value.get(key))}
    at = rng.randrange(len(value))
    return [*value[:at], _damaged(rng, value[at]), *value[at + 1 :]]


def _request(rng):
    kind = rng.choice(["Generate"] * 40 + ["Consult", "Consult", "GetStats", "Abort", "GetExpertLoad", "StopProfile"])
    messages = [{"role": "user", "content": "7"}, *rng.sample(MESSAGES, rng.randrange(3))]
    if kind == "Consult":
        jobs = {"type": "AskJobs", "url": "/v1/chat/completions", "body": {"messages": messages} | _some(rng, BODY, 2)}
        return {"type": kind, "question": rng.choice([jobs, {"type": "AskTokens", "start": 500}])}
    if kind != "Generate":
        return {"type": kind}
    form = {"thinking": ["<think>", "</think>"]} | _some(rng, ANSWER_FORM, 4)
    given = [{"prompt": "12"}, {"prompt": [0, 9], "answer": form}, {"messages": messages, "body": _some(rng, BODY, 2)}]
    common = {"type": kind, "stream": rng.random() < 0.5, "caller": rng.choice(TEXTS[:6])}
    return common | rng.choice(given) | {"params": {"max_tokens": rng.choice([0, 3, 6])} | _some(rng, PARAMS, 4)}


def draw_frame(rng, request_id):
    request = {"id": request_id} | _request(rng)
    for _ in range(rng.choice([0, 1, 1, 2])):
        request = _damaged(rng, request)
    frame = msgpack.packb(request)
    while (at := frame.find(b"\xa8NEST")) >= 0:  # deeper than msgpack itself would go
        nest = rng.choice([b"\x91", b"\x81\xa5items"]) * int(frame[at + 5 : at + 9])
        frame = frame[:at] + nest + b"\x80" + frame[at + 9 :]
    if rng.random() < 0.1:
        at = rng.randrange(len(frame))
        frame = frame[:at] + rng.randbytes(rng.randrange(3)) + frame[at + rng.randrange(2) :]
    return frame
