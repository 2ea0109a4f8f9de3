"""Pieces of a grammar in llguidance's Lark."""

import json

from latentserve.runtime.tokenizer.grammars import JSON_STYLE

from .bodies import Json

LENIENT = {"lenient": True, "coerce_one_of": True}  # llguidance then passes over what it cannot enforce
STRICT = {"lenient": False, "coerce_one_of": False}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")  # Lark takes no raw DEL


def literal(text: str) -> str:
    return quoted(text) if text else ""


def guided(schema: Json, options: Json) -> Json:
    """With llguidance's options, but for those that it sets itself."""
    own = schema.get("x-guidance")
    return schema | {"x-guidance": options | (own if isinstance(own, dict) else {})}


def json_rule(schema: Json, **options: bool) -> str:
    return "%json " + json.dumps(guided(schema, JSON_STYLE | options))
