"""Requests from a JSON Lines file."""

import codecs
import json
import sys
from pathlib import Path
from typing import Any

import msgspec

from latentserve.errors import RequestError
from latentserve.params import SamplingParams

from .jobs import Job, read_job


def read_jobs(
    path: str, defaults: SamplingParams, typed: dict[str, Any] | None = None
) -> tuple[list[Job], dict[int, str]]:
    """The good lines, and by their numbers what is wrong with the others. Blank lines are neither."""
    content = _as_utf8(path)
    _refuse_one_document(path, content)
    jobs = []
    problems = {}
    for number, line in enumerate(content.splitlines(), 1):  # of bytes, so that U+2028 in a prompt ends no line
        try:
            if text := line.decode().lstrip("\ufeff").strip():  # joined files have a mark for each part
                jobs.append(read_job(number, _parsed(text), defaults, typed or {}))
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
        except UnicodeError:
            raise RequestError("holds half of a surrogate pair, such as an emoji that was cut in two") from None
        except ValueError:
            raise error from None
        return value
