"""Chats, and the demo model under other templates."""

import json
import shutil
from array import array
from pathlib import Path

from tokenizers import Tokenizer

from latentserve import SamplingParams
from latentserve.demo import CHECKPOINT
from latentserve.runtime.chat.bodies import ChatBody, convert
from latentserve.runtime.chat.model import ChatModel
from latentserve.runtime.messages import Progress
from latentserve.runtime.tokenizer.sample import Reading, Sample
from latentserve.runtime.tokenizer.text import TextCodec

ENCODERS = {  # by form: our stand-in, and its place in a checkpoint
    "dsml": ("encoder_code.py", "encoding/encoding_dsv32.py"),
    "dsml-v4": ("encoder_code_v4.py", "encoding/encoding_dsv4.py"),
}


def with_tokens(folder, tokens):
    """A copy of the demo model in which these are single tokens. Its tables have rows to spare."""
    shutil.copytree(CHECKPOINT, folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def with_encoder(folder, tokens=(), form="dsml"):
    """A copy of the demo model with code in place of its chat template."""
    with_tokens(folder, [*tokens, "｜DSML｜"])
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": None}))
    (folder / "encoding").mkdir()
    code, file = ENCODERS[form]
    shutil.copy(Path(__file__).with_name(code), folder / file)
    return folder


def model_with(folder, template, checkpoint=CHECKPOINT, **defaults):
    (folder / "chat.jinja").write_text(template)
    return model_of(checkpoint, defaults, chat_template=str(folder / "chat.jinja"))


def model_of(checkpoint, defaults=None, **options):
    model = ChatModel(TextCodec(checkpoint, print, **options), vocab_size=512, max_queue=4096, defaults=defaults or {})
    model.context = 100_000
    return model


def job_of(model, messages, **fields):
    return model.prepare_chat(convert({"messages": messages, **fields}, ChatBody))


def prompt_of(model, messages, **fields):
    return model.codec.decode(job_of(model, messages, **fields).prompt)


def deltas_of(ids, per_step, **reading):
    """Of a chat's sample whose model writes these tokens and then stops."""
    sample = Sample(Reading(params=SamplingParams(), takes_apart=True, **reading), 0)
    deltas = []
    for start in range(0, len(ids), per_step):
        sample.add(Progress(0, array("i", ids[start : start + per_step]).tobytes(), [], 0, None))
        deltas.append(sample.take_delta())
        if deltas[-1].finish_reason:
            return deltas
    sample.finish("stop")
    return [*deltas, sample.take_delta()]


def calls_of(deltas):
    pieces = [call for delta in deltas for call in delta.tool_calls]
    return [
        (call["name"], "".join(each["arguments"] for each in pieces if each["index"] == call["index"]))
        for call in pieces
        if "name" in call
    ]


def tool(name, **function):
    return {"type": "function", "function": {"name": name, **function}}


def calling(*calls, **keys):
    """An assistant's turn. A call is its id, its name and its arguments."""
    made = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": _text(arguments)}}
        for call_id, name, arguments in calls
    ]
    return {"role": "assistant", "content": None, "tool_calls": made, **keys}


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def _text(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
