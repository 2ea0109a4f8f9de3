"""The requests of neighbours.py: each has one field at its limit, or far past it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

Json = dict[str, Any]

A = 66  # the token "a"
SERVED = ("length", "stop", "200")
# The demo's own shows the last message alone. This one shows tools, and wants arguments as objects.
TEMPLATE = (
    "{{ tools | tojson if tools }}{{ documents | tojson if documents }}{% for m in messages %}{{ m.content }}"
    '{% for c in m.tool_calls %}<tool_call>{"name": "{{ c.function.name }}", '
    '"arguments": {{ c.function.arguments | tojson }}}</tool_call>{% endfor %}{% endfor %}'
)


class Case(NamedTuple):
    name: str
    size: int
    make: Callable[[int], list[Json]]  # fields of `Generate`s, or with `url` HTTP bodies
    endings: tuple[str, ...] = SERVED  # at the full size; one that is refused by mistake would measure nothing
    budget: float = 0  # of CPU seconds, where a stated limit on its time bounds it in place of its size
    is_cached: bool = False  # so each run needs a size of its own


def generate(prompt: Any = "1", **params: Any) -> list[Json]:
    return [{"prompt": prompt, "params": {"max_tokens": 2, "temperature": 0} | params}]


def chat(*messages: Json, **body: Any) -> list[Json]:
    return [{"messages": [MESSAGE, *messages], "body": body, "params": SHORT}]


def post(url: str, **body: Any) -> list[Json]:
    return [{"url": url, **body}]


def complete(prompt: Any = "1", **body: Any) -> list[Json]:
    return post("/v1/completions", prompt=prompt, **{"max_tokens": 1} | body)


def post_chat(*messages: Json, **body: Any) -> list[Json]:
    return post("/v1/chat/completions", messages=[MESSAGE, *messages], **SHORT | body)


def user(content: Any = "1", **keys: Any) -> Json:
    return {"role": "user", "content": content, **keys}


def special_tokens(count: int, spacing: int = 0) -> str:
    return "<|end|>".ljust(spacing, "1") * count


def calling(arguments: str, calls: int = 1) -> Json:
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}] * calls}


def tools(count: int, parameters: Json | None = None) -> list[Json]:
    return [{"type": "function", "function": {"name": f"f{at}", "parameters": parameters}} for at in range(count)]


def distinct_tools(count: int) -> list[Json]:
    schemas = ({"properties": {f"f{at}p{each}": {} for each in range(20)}} for at in range(count))
    return [{"type": "function", "function": {"name": f"f{at}", "parameters": each}} for at, each in enumerate(schemas)]


def forcing(parameters: Json) -> Json:
    return {"tools": tools(1, parameters), "tool_choice": "required"}


def stops(length: int) -> list[str]:
    """One nearly matches at every character, and the others begin to."""
    return ["a" * (length - 1) + "b", *(f"ab{at:03}".ljust(length, "c") for at in range(255))]


def words(count: int) -> list[str]:
    """Of many lengths, each a token short of being written."""
    return ["a" * (at % 128) + "bcdefghi"[at // 128] for at in range(count)]


def empty_lists(count: int) -> msgspec.Raw:
    return msgspec.Raw(b"\xdd" + count.to_bytes(4) + b"\x90" * count)


def lists_as_text(count: int) -> str:
    return '{"a":[' + "[]," * count + "[]]}"


def wide(count: int) -> Json:
    return {"type": "object", "properties": {f"p{at}": {"enum": [1]} for at in range(count)}}


def nested(count: int) -> Json:
    """So many properties in all, in objects of ten, and no two of one name."""
    groups = {f"g{at}": {"properties": {f"g{at}p{each}": {} for each in range(9)}} for at in range(count // 10)}
    return {"type": "object", "properties": groups | {f"p{at}": {} for at in range(count % 10)}}


def required(count: int) -> Json:
    return wide(count) | {"required": list(wide(count)["properties"])}


def union(count: int) -> Json:
    return {"anyOf": [{"type": "object", "properties": {f"p{at}": {"enum": [1]}}} for at in range(count)]}


def brackets(count: int) -> Json:
    """Each could open a class of characters, and none is closed."""
    return {"properties": {"a": {"type": "string", "pattern": "^(?=a)" + "[" * count}}}


def chain(rules: int) -> str:
    return "root ::= r0\n" + "".join(f"r{at} ::= r{at + 1}\n" for at in range(rules)) + f'r{rules} ::= "a"\n'


def masking(tokens: int) -> float:
    return 5 + 0.02 * tokens


def refused(*fields: str) -> tuple[str, ...]:
    return tuple(f"refused: {field}" for field in fields)


SHORT = {"max_tokens": 2, "truncate_prompt_tokens": 9}
ALL_A = {"logit_bias": {A: 100}}
FULL_BIAS = {"logit_bias": dict.fromkeys(range(512), 1)}
MESSAGE = user()
PART = {"type": "text", "text": "1"}
AMBIGUOUS = "start: s\ns: s s | /[a-z ]/"
# The CPU seconds that docs/structured.md states.
TRYING = 0.05 + 3  # a new grammar, which is then refused or compiled once more

OF_SAMPLING = [
    Case("stop", 1024, lambda size: generate(stop=stops(size), max_tokens=size, n=16, **ALL_A)),
    Case("n, with full stops", 4096, lambda size: generate(n=size, stop=stops(1024), max_tokens=1)),
    Case("n, with a bias", 4096, lambda size: generate(n=size, max_tokens=1, **FULL_BIAS)),
    Case("n, with a grammar", 4096, lambda size: generate(n=size, regex="a+")),
    Case("n, with a large grammar", 300, lambda size: generate(n=size, json_schema=wide(500), max_tokens=4)),
    Case("stop_token_ids", 65536, lambda size: generate(stop_token_ids=[7] * size, n=64)),
    Case("allowed_token_ids", 65536, lambda size: generate(allowed_token_ids=[A] * size, n=64)),
    Case("bad_words", 1024, lambda size: generate(bad_words=words(size), n=16, max_tokens=150, **ALL_A)),
    Case("logprobs", 128, lambda size: generate(logprobs=size, n=16, max_tokens=200, ignore_eos=True)),
    Case("prompt_logprobs", 128, lambda size: generate([7] * 2000, prompt_logprobs=size, n=2, max_tokens=0)),
    Case("prompt of ids", 2_000_000, lambda size: generate([300] * size, **SHORT)),
    Case("prompt of text", 60 << 20, lambda size: generate("1 " * (size // 2), **SHORT)),
    Case("requests", 20_000, lambda size: generate(top_p=2) * size, refused("top_p")),
]
OF_CHATS = [
    Case("messages", 16383, lambda size: chat(*[MESSAGE] * size)),
    Case("a message's parts", 130_000, lambda size: chat(user([PART] * size))),
    Case("special tokens", 1 << 19, lambda size: chat(user(special_tokens(size, spacing=120)))),
    Case("special tokens past the limit", 8 << 20, lambda size: chat(user(special_tokens(size))), refused("messages")),
    Case("values in a message", 130_000, lambda size: chat(user(extra=[[0] * 15] * size))),
    Case("floats in documents", 131_000, lambda size: chat(documents=[{"a": [1e-300 / 3] * size}])),
    Case("floats past the limit", 2_000_000, lambda size: chat(documents=[{"a": [0.1] * size}]), refused("documents")),
    Case("values past the limit", 60_000_000, lambda size: chat(user(extra=empty_lists(size))) * 3, refused("frame")),
    Case("tools", 2048, lambda size: chat(tools=tools(size, wide(25)))),
    Case("calls", 60_000, lambda size: chat(calling("{}", size))),
    Case("arguments", 65_000, lambda size: chat(calling(lists_as_text(size)))),
    Case("arguments past the limit", 20_000_000, lambda size: chat(calling(lists_as_text(size))), refused("messages")),
]
OF_GRAMMARS = [
    Case("a schema, optional", 512, lambda size: generate(json_schema=wide(size))),
    Case("a schema, required", 2048, lambda size: generate(json_schema=required(size))),
    Case("a schema, nested", 2048, lambda size: generate(json_schema=nested(size))),
    Case("a schema, union", 1024, lambda size: generate(json_schema=union(size))),
    Case("forced tools' schemas", 350, lambda size: chat(tools=distinct_tools(size), tool_choice="required")),
    Case(
        "regex",
        100_000,
        lambda size: [generate(regex="a?" * (size + 100 * at))[0] for at in range(4)],
        refused("regex"),
        budget=4 * TRYING,
    ),
    Case(
        "grammar",
        2000,
        lambda size: generate(grammar=AMBIGUOUS, max_tokens=size, **ALL_A),
        refused("grammar"),
        budget=masking(2000),
    ),
    Case("GBNF", 2000, lambda size: chat(guided_grammar=chain(size)), (*SERVED, *refused("grammar"))),
    Case("choice", 25_000, lambda size: chat(guided_choice=list(map(str, range(size))))),
    Case("forced tools", 2048, lambda size: chat(tools=tools(size), tool_choice="required")),
    Case("a pattern", 250_000, lambda size: generate(json_schema=brackets(size)), refused("json_schema")),
    Case("a tool's pattern", 60_000_000, lambda size: chat(**forcing(brackets(size)))),
    Case("a tool's schema", 60_000, lambda size: chat(**forcing(wide(size)))),
    Case(
        "a schema as text",
        20_000_000,
        lambda size: chat(tools=tools(1), guided_json=lists_as_text(size)),
        refused("guided_json"),
    ),
]
OVER_HTTP = [
    Case("prompts", 4096, lambda size: complete(["1"] * size, **FULL_BIAS)),
    Case("prompt of ids", 4_000_000, lambda size: complete([300] * size, **SHORT)),
    Case("prompt of text", 30 << 20, lambda size: complete("1 " * (size // 2), **SHORT)),
    Case("echo", 128, lambda size: complete([7] * 2000, echo=True, logprobs=size, n=8)),
    Case("top_logprobs", 128, lambda size: post_chat(logprobs=True, top_logprobs=size, n=8, max_tokens=400, **ALL_A)),
    Case("stream", 4096, lambda size: complete(n=size, stream=True, max_tokens=2)),
    Case("messages", 16383, lambda size: post_chat(*[MESSAGE] * size)),
    Case("special tokens", 1 << 19, lambda size: post_chat(user(special_tokens(size, spacing=60)))),
    Case("tools", 2048, lambda size: post_chat(tools=tools(size, wide(25)))),
    Case("arguments", 10_000_000, lambda size: post_chat(calling(lists_as_text(size))), ("413",)),
    Case("metadata", 260_000, lambda size: complete(metadata={"a": [[]] * size})),
    Case("metadata past the limit", 10_000_000, lambda size: complete(metadata={"a": [[]] * size}), ("413",)),
    Case("long numbers", 50_000, lambda size: post_chat(documents=[{"a": [10**639] * size}])),
    Case("logit_bias", 250_000, lambda size: complete(logit_bias=dict.fromkeys(range(size), 1)), ("413",)),
    Case("tokenize", 131_000, lambda size: post("/tokenize", prompt="1" * size, return_token_strs=True)),
    Case("detokenize", 262_144, lambda size: post("/detokenize", tokens=[7] * size)),
    Case("detokenize past the limit", 15_000_000, lambda size: post("/detokenize", tokens=[7] * size), ("413",)),
    Case("/v1/messages", 50_000, lambda size: post("/v1/messages", messages=[user([PART] * size)], **SHORT)),
    Case("/v1/responses", 16_000, lambda size: post("/v1/responses", input=[MESSAGE] * size, **SHORT)),
]
CASES = [
    *OF_SAMPLING,
    *OF_CHATS,
    *(case._replace(is_cached=True) for case in OF_GRAMMARS),
    *(case._replace(name=f"HTTP {case.name}") for case in OVER_HTTP),
]
