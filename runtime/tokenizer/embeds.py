"""Checks a prompt that is given as embeddings, and names its pages for the prefix cache."""

import hashlib
from typing import Any

import numpy as np

from latentserve.errors import ContextLengthError, RequestError
from latentserve.protocol import Generate
from latentserve.runtime.messages import EmbeddedPrompt
from latentserve.runtime.settings import Settings

from .validation import kept_tokens

FIELD = "prompt_embeds"
# NumPy has no bfloat16, so values are read as integers. With all of its exponent's bits, one is NaN or infinite.
EXPONENTS: dict[str, Any] = {
    "float32": np.uint32(0x7F800000),
    "float16": np.uint16(0x7C00),
    "bfloat16": np.uint16(0x7F80),
}


def embedded_prompt(request: Generate, settings: Settings, context: int) -> EmbeddedPrompt:
    embeds = request.prompt_embeds
    assert embeds
    if any(other is not None for other in (request.prompt, request.messages, request.body, request.answer)):
        raise RequestError("they exclude a prompt, messages, a body and an answer's form", field=FIELD)
    if settings.routes_by_id:
        raise RequestError("this model chooses experts by token id, so it needs the tokens", field=FIELD)
    if request.params.prompt_logprobs is not None:
        raise RequestError("a prompt of embeddings has no tokens to score", field="prompt_logprobs")
    tokens, width = embeds.shape
    exponent = EXPONENTS[embeds.dtype]
    if width != settings.hidden_size:
        raise RequestError(f"they are {width} wide, and the model's are {settings.hidden_size}", field=FIELD)
    if len(embeds.data) != (size := tokens * width * exponent.itemsize):
        raise RequestError(f"their shape and type take {size} bytes, and there are {len(embeds.data)}", field=FIELD)
    if not tokens:
        raise RequestError("has no tokens", field=FIELD)
    kept = kept_tokens(tokens, request.params, context)
    if kept > context:
        raise ContextLengthError.of(context, f"the prompt has {kept}", FIELD)
    embeds = embeds.rows(tokens - kept, tokens)
    bits = np.frombuffer(embeds.data, exponent.dtype).reshape(kept, width)
    if len(spoiled := np.flatnonzero((bits & exponent == exponent).any(1))):
        raise RequestError(f"row {tokens - kept + spoiled[0]} holds NaN or infinity", field=FIELD)
    pages = (bits[start : start + settings.page_size] for start in range(0, kept, settings.page_size))
    return EmbeddedPrompt(embeds, [hashlib.sha256(embeds.dtype.encode() + page.tobytes()).digest() for page in pages])
