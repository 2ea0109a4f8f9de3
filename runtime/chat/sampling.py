"""A request's sampling parameters, over the checkpoint's defaults."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from latentserve.errors import EngineError, RequestError
from latentserve.models.loading.files import read_json
from latentserve.params import SamplingParams
from latentserve.runtime.tokenizer.grammars import FIELDS

from .bodies import Generation

PASSED_ON = set(Generation.__struct_fields__).intersection(SamplingParams.__struct_fields__).difference(FIELDS)


class _GenerationConfig(msgspec.Struct, omit_defaults=True):
    do_sample: bool | None = None
    temperature: Annotated[float, Meta(ge=0, le=1000)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    max_new_tokens: Annotated[int, Meta(ge=1)] | None = None


def read_defaults(folder: Path) -> dict[str, Any]:
    """What generation_config.json sets, by the names of `SamplingParams`."""
    path = folder / "generation_config.json"
    try:
        defaults = msgspec.to_builtins(msgspec.convert(read_json(path), _GenerationConfig))
    except msgspec.ValidationError as error:
        raise EngineError(f"{path}: {error}") from None
    if defaults.pop("do_sample", None) is False:
        defaults["temperature"] = 0.0
    if "max_new_tokens" in defaults:
        defaults["max_tokens"] = defaults.pop("max_new_tokens")
    return defaults


def sampling_params(body: Generation, base: SamplingParams) -> SamplingParams:
    """`base` with what the body gives, but for structured output."""
    fields = {name: value for name in PASSED_ON if (value := getattr(body, name)) is not None}
    if fields.get("thinking_token_budget") == -1:
        fields["thinking_token_budget"] = None
    try:
        if body.logit_bias is not None:
            fields["logit_bias"] = {int(token): bias for token, bias in body.logit_bias.items()} or None
    except ValueError:
        raise RequestError("its keys must be token ids", field="logit_bias") from None
    return msgspec.structs.replace(base, **fields, **dict.fromkeys(FIELDS))


def with_default_length(params: SamplingParams, default: int | None, room: int) -> SamplingParams:
    """`room` is what the prompt leaves of the context. Only a limit that the client set is refused for its size."""
    if params.max_tokens is not None or default is None or (limit := max(default, params.min_tokens)) >= room:
        return params
    return msgspec.structs.replace(params, max_tokens=limit)
