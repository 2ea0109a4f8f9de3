"""A real server, whose answers a test can dictate: no small model writes tool calls."""

import contextlib
import json
import shutil
import warnings
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer

from latentserve.demo import CHECKPOINT
from tests.injection import injected
from tests.serving.harness import DEADLINE, start_engine

from .probes import DICTATED_SEED, dictate, fail_masks

KEY, NAME = "sk-a-test-key", "numbers/demo"
TOKENIZER = Tokenizer.from_file(str(CHECKPOINT / "tokenizer.json"))
ENDLESS = {"max_tokens": 2000, "extra_body": {"ignore_eos": True}}
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}


def _strict_tool(name, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "strict": True, "parameters": schema}}


COUNT = _strict_tool("count", to={"type": "integer", "minimum": 1, "maximum": 99})
SWITCH = _strict_tool("switch", on={"type": "boolean"})


def user(content):
    return [{"role": "user", "content": content}]


class Server:
    def __init__(self, engine, script):
        self.engine, self._script = engine, script
        self.openai = openai.OpenAI(base_url=f"{engine.http_url}/v1", api_key=KEY, max_retries=0, timeout=DEADLINE)
        self.http = httpx.Client(base_url=engine.http_url, headers={"authorization": f"Bearer {KEY}"}, timeout=DEADLINE)

    def chat(self, messages, **fields):
        return self.openai.chat.completions.create(model=NAME, messages=messages, **fields)

    def complete(self, prompt, **fields):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # OpenAI retired its own
            return self.openai.completions.create(model=NAME, prompt=prompt, **fields)

    def dictating(self, text):
        """The fields of a request whose answer is `text`, or these tokens."""
        ids = TOKENIZER.encode(text, add_special_tokens=False).ids if isinstance(text, str) else text
        self._script.write_text(json.dumps(ids))
        return {"seed": DICTATED_SEED, "logit_bias": {str(TOKENIZER.token_to_id("<|end|>")): -100}}

    def prompt_of(self, messages, **fields):
        tokens = self.http.post("/tokenize", json={"messages": messages, **fields}).raise_for_status().json()["tokens"]
        return self.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]

    def metrics(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


@contextlib.contextmanager
def serving(folder: Path, template, generation_config=None, **options):
    model = shutil.copytree(CHECKPOINT, folder / "model")
    (model / "generation_config.json").write_text(json.dumps(generation_config or {"do_sample": False}))
    (folder / "chat.jinja").write_text(template)
    options = {"api_key": KEY, "served_model_name": NAME, "chat_template": str(folder / "chat.jinja")} | options
    with injected(dictate, role="tokenizer", script=folder / "script.json"), injected(fail_masks, role="tokenizer"):
        engine = start_engine(model, http_port=0, **options)
    server = Server(engine, folder / "script.json")
    with engine, server.openai, contextlib.closing(server.http):
        yield server
