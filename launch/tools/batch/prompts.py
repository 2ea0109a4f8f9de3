"""Requests from a JSON Lines file.

A line is a prompt (text or token ids), or an object with "prompt" or "messages" and any sampling parameters.
"""

import codecs
import json
import sys
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from latentserve.async_client import AsyncClient, Messages, Prompt
from latentserve.errors import RequestError
from latentserve.params import SamplingParams
from latentserve.protocol import Delta, Output


class Job(NamedTuple):
    line: int
    prompt: Prompt | None
    messages: Messages | None
    params: SamplingParams
    extra: dict[str, Any]  # the line's other fields, such as an id

    def stream(self, client: AsyncClient) -> AsyncGenerator[Delta, None]:
        if self.prompt is None:
            return client.stream_chat(self.messages or [], self.params)
        return client.stream(self.prompt, self.params)

    async def run(self, client: AsyncClient) -> Output:
        if self.prompt is None:
            return await client.chat(self.messages or [], self.params)
        return await client.generate(self.prompt, self.params)


class _Text(msgspec.Struct):
    prompt: Prompt | None = None
    messages: Messages | None = None


def read_jobs(path: str, defaults: SamplingParams) -> tuple[list[Job], dict[int, str]]:
    """The good lines, and by their numbers what is wrong with the others. Blank lines are neither."""
    content = _as_utf8(path)
    _refuse_one_document(path, content)
    jobs = []
    problems = {}
    for number, line in enumerate(content.splitlines(), 1):  # of bytes, so that U+2028 in a prompt ends no line
        try:
            if text := line.decode().lstrip("\ufeff").strip():  # joined files have a mark for each part
                jobs.append(_job(number, _parsed(text), defaults))
        except UnicodeError:
            problems[number] = "is not UTF-8 text; save the file as UTF-8"
        except (msgspec.DecodeError, RequestError, RecursionError) as error:
            problems[number] = str(error).replace("`$.", "`")
    if not jobs and not problems:
        raise RequestError(f"--input: {path} has no prompts")
    if unused := sorted({name for job in jobs for name in job.extra} - {"id"}):
        print(f"note: these fields of {path} do not affect the answers: {', '.join(unused[:20])}", file=sys.stderr)
    return jobs, problems


def _as_utf8(path: str) -> bytes:
    try:
        content = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
        if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell writes
            return content.decode("utf-16").encode()
    except OSError as error:
        raise RequestError(f"--input: cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise RequestError(f"--input: {path} is broken UTF-16; save it as UTF-8") from None
    return content.removeprefix(codecs.BOM_UTF8)


def _refuse_one_document(path: str, content: bytes) -> None:
    """Some lines of an indented JSON file would pass for prompts."""
    try:
        whole = msgspec.json.decode(content)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return
    listed = isinstance(whole, list) and not all(isinstance(item, int) for item in whole)
    if listed or len(content.strip().splitlines()) > 1:
        fix = "jq -c '.[]'" if listed else "jq -c ."
        raise RequestError(f"--input: {path} is one JSON document, not one request a line; `{fix}` converts it")


def _parsed(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError as error:
        try:  # Python writes NaN, which is not JSON, for a table's missing values
            value = json.loads(text, parse_constant=lambda name: None if name == "NaN" else float(name))
            msgspec.json.encode(value)  # refuses half of a surrogate pair
        except ValueError:
            raise error from None
        return value


def _job(number: int, value: Any, defaults: SamplingParams) -> Job:
    fields = value if isinstance(value, dict) else {"prompt": value}
    text = msgspec.convert(fields, _Text)
    if (text.prompt is None) == (text.messages is None):
        raise RequestError('needs one of "prompt" and "messages"')
    known = SamplingParams.__struct_fields__
    own = {name: value for name, value in fields.items() if name in known and value is not None}
    params = msgspec.convert(msgspec.structs.asdict(defaults) | own, SamplingParams, strict=False)
    extra = {name: value for name, value in fields.items() if name not in (*known, *_Text.__struct_fields__)}
    return Job(line=number, prompt=text.prompt, messages=text.messages, params=params, extra=extra)
