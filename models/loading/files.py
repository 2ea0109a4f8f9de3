"""Finding a model's folder and reading its JSON files."""

import json
import math
import os
import re
import sys
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from latentserve import demo
from latentserve.errors import EngineError

SMALL_FILES = ["*.json", "*.jinja", "*.model", "merges.txt"]
# Code in place of a chat template, by `model_type`.
ENCODER_FILES = {"deepseek_v32": "encoding/encoding_dsv32.py", "deepseek_v4": "encoding/encoding_dsv4.py"}
CODE_FILES = ["*.py", "*.tiktoken", "*.txt", *ENCODER_FILES.values()]  # remote code, and vocabularies only it reads
WEIGHT_FILES = ["model*.safetensors"]
QUIET_SECONDS = 2  # a download that is over by then shows no progress bar
ROPE_SPELLINGS = ("rope_scaling", "rope_parameters")


class HubOptions(NamedTuple):
    revision: str | None = None
    cache_dir: str | None = None


DEFAULT_HUB = HubOptions()


def find_model(model: str, patterns: list[str], hub: HubOptions = DEFAULT_HUB) -> Path:
    """The folder for a path, `demo` or a Hugging Face id. Of an id, `patterns` are downloaded."""
    folder = Path(os.path.expanduser(model))
    if model == "demo" and not os.path.exists(folder / "config.json"):
        return demo.CHECKPOINT
    if model and os.path.isdir(folder):
        return folder.resolve()
    if os.path.exists(folder) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model):
        raise EngineError(
            f"{model or 'an empty name'} is not a folder; give a model's folder, a Hugging Face id or `demo`"
        )
    return _download(model, patterns, hub)


def _download(model: str, patterns: list[str], hub: HubOptions) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    bars = []
    shown_from = time.monotonic() + QUIET_SECONDS

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"leave": False})
            bars.append(self)

        def display(self, *args: Any, **options: Any) -> Any:
            return time.monotonic() > shown_from and super().display(*args, **options)

    try:
        download = partial(snapshot_download, model, revision=hub.revision, cache_dir=hub.cache_dir, tqdm_class=Bar)
        folder = download(allow_patterns=patterns, ignore_patterns=["*/*"])  # a star matches slashes too
        if nested := [pattern for pattern in patterns if "/" in pattern]:
            download(allow_patterns=[*nested, "config.json"], ignore_patterns=[])  # it warns if nothing matches
        return Path(folder)
    except Exception as error:
        raise EngineError(_why_not(model, hub, error)) from error
    finally:
        for bar in bars:  # left open, they would print themselves when Python exits
            bar.close()
        if sys.stderr.isatty():  # a cleared bar leaves the cursor at the line's end
            print(end="\r", file=sys.stderr, flush=True)


def _why_not(model: str, hub: HubOptions, error: Exception) -> str:
    from huggingface_hub import errors, get_token

    token = "the token in use (HF_TOKEN, or that of `hf auth login`) has no access" if get_token() else "set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"{model} is gated: accept its terms on its Hugging Face page. If you have, {token}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{model} has no branch, tag or commit {hub.revision or 'main'}"
    reason = str(error).strip().partition("\n")[0]
    if isinstance(error, errors.RepositoryNotFoundError):
        reason = f"there is no such model. If it is private, {token}"
    elif isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403):
        reason = f"access is denied ({error.response.status_code}); {token}"
    elif isinstance(error, OSError) and error.filename:
        return f"cannot download {model} to {error.filename}: {error.strerror}. --download-dir names another place"
    return f"{model} is not a folder, and Hugging Face did not give it: {reason}"


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 or -32 as Windows tools save it; without a byte-order mark."""
    content = path.read_bytes()
    return content.decode(json.detect_encoding(content))


def _finite(entries: dict[str, Any]) -> dict[str, Any]:
    for key, value in entries.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError(f"{key} is {value}")
    return entries


def read_json(path: Path, required: bool = False) -> dict[str, Any]:
    """The object in `path`; an empty one if an optional file is missing."""
    try:
        # Python reads NaN and Infinity, which in a model's config would spoil every logit.
        content = json.loads(read_text(path), object_hook=_finite if path.name == "config.json" else None)
    except FileNotFoundError:
        if required:
            raise EngineError(f"{path.parent} has no {path.name}") from None
        return {}
    except (OSError, ValueError) as error:
        raise EngineError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise EngineError(f"{path} must hold a JSON object")
    return content


def read_config_json(folder: Path, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Each of `overrides` replaces a top-level key whole, under either of RoPE's spellings.

    In a multimodal model they reach the text model too, as do those that they have under `text_config`.
    """
    config = read_json(folder / "config.json", required=True)
    overrides = dict(overrides or {})
    if isinstance(text := config.get("text_config"), dict) and isinstance(overrides.get("text_config", {}), dict):
        nested = overrides.pop("text_config", {})
        shared = {key: value for key, value in overrides.items() if key not in ("architectures", "model_type")}
        config["text_config"] = _overridden(text, shared | nested)
    return _overridden(config, overrides)


def _overridden(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    for name in ROPE_SPELLINGS:
        rope = config.get(name)
        is_replaced = any(spelling in overrides for spelling in ROPE_SPELLINGS)
        if isinstance(rope, dict) and "rope_theta" in rope and (is_replaced or "rope_theta" in overrides):
            config["rope_theta"] = rope.pop("rope_theta")
        if is_replaced:
            config.pop(name, None)
    return config | overrides
