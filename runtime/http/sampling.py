"""A request's sampling parameters, over the checkpoint's defaults."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from latentserve.errors import EngineError, RequestError
from latentserve.models.loading.files import read_json
from latentserve.params import SamplingParams

from .bodies import Generation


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


def sampling_params(body: Generation, defaults: dict[str, Any], room: int, **overrides: Any) -> SamplingParams:
    """`room` is what the prompt leaves of the context. `overrides` outrank the body, where they are not None."""
    given = {
        name: getattr(body, name) for name in Generation.__struct_fields__ if name in SamplingParams.__struct_fields__
    }
    fields = defaults.copy()
    limit = max(fields.pop("max_tokens", room), body.min_tokens or 0)
    if limit < room:  # only a limit that the client set is refused for its size
        fields["max_tokens"] = limit
    fields |= {name: value for name, value in (*given.items(), *overrides.items()) if value is not None}
    try:
        fields["logit_bias"] = {int(token): bias for token, bias in (body.logit_bias or {}).items()} or None
    except ValueError:
        raise RequestError("its keys must be token ids", field="logit_bias") from None
    return SamplingParams(**fields)
