"""From a caller's array of embeddings to the wire, without importing torch."""

import sys
from typing import Any

from .errors import RequestError
from .protocol import MAX_FRAME_BYTES, PromptEmbeds


def is_embeds(prompt: object) -> bool:
    """Token ids have one axis, and a batch of them is no prompt."""
    return getattr(prompt, "ndim", 0) > 1 and "float" in str(getattr(prompt, "dtype", ""))


def packed_embeds(array: Any) -> PromptEmbeds:
    """A NumPy array, or a tensor on any device. 16-bit types travel as they are, and others as float32."""
    if array.ndim != 2:
        raise RequestError(f"give [tokens, hidden size], not {list(array.shape)}", field="prompt_embeds")
    name = str(array.dtype).removeprefix("torch.")
    dtype: Any = name if name in ("float16", "bfloat16") else "float32"
    tokens, width = array.shape
    if tokens * width * (4 if dtype == "float32" else 2) > MAX_FRAME_BYTES:
        reason = f"they are larger than the {MAX_FRAME_BYTES >> 20} MiB that a request may have"
        raise RequestError(reason, "too_large", field="prompt_embeds")
    if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
        array = array.detach().to("cpu", getattr(torch, dtype))
        array = (array.view(torch.int16) if dtype == "bfloat16" else array).numpy()
    elif name != dtype:
        array = array.astype(dtype)
    return PromptEmbeds((tokens, width), dtype, array.tobytes())
