"""An engine's options: the flags of the command line, and the keyword arguments of `Engine`."""

import json
import os
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from latentserve.errors import EngineError
from latentserve.models.loading.files import HubOptions

HTTP_HOST = "127.0.0.1"
GPU_MAX_RUNNING = 512
GPU_PAGE_SIZE = 64  # unless the model needs a larger one
Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Seconds = Annotated[float, Meta(gt=0, le=10**9)]


class Options(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    tp: Annotated[Count, Meta(description="tensor parallel size: the ranks of one attention replica")] = 1
    dp: Annotated[Count, Meta(description="data parallel attention replicas; there are tp x dp workers")] = 1
    ep: Annotated[Count | None, Meta(description="expert parallel size (default: tp x dp, but 1 in plain TP)")] = None
    moe_dispatch: Annotated[
        Literal["gather", "all-to-all"], Meta(description="how tokens reach their experts (default: gather)")
    ] = "gather"
    dense_tp: Annotated[Literal[1] | None, Meta(description="1 replicates the dense MLPs on every rank")] = None
    redundant_experts: Annotated[
        int, Meta(ge=0, description="EPLB: extra physical experts in each layer, for copies of busy ones (default: 0)")
    ] = 0
    collectives: Annotated[
        Literal["auto", "nccl", "peer"],
        Meta(description="peer is fused kernels over NVLink; auto takes them at the sizes where they beat NCCL"),
    ] = "auto"
    two_batch_overlap: Annotated[
        bool, Meta(description="in large steps, half of the tokens run an MLP while the other half travel")
    ] = False
    overlap_min_tokens: Annotated[
        Count | None, Meta(description="the smallest step that is split, in a replica's tokens (default: 512)")
    ] = None
    device: Annotated[Literal["auto", "cuda", "cpu"], Meta(description="auto takes GPUs if there are any")] = "auto"
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        Meta(description="auto is the checkpoint's 16-bit type on GPUs (for MLA, bfloat16), and float32 on the CPU"),
    ] = "auto"
    load_format: Annotated[
        Literal["auto", "dummy"], Meta(description="dummy makes seeded random weights, and reads no weight file")
    ] = "auto"
    revision: Annotated[str | None, Meta(title="NAME", description="a Hugging Face branch, tag or commit")] = None
    download_dir: Annotated[
        str | None, Meta(title="DIR", description="where downloads are kept (default: Hugging Face's cache)")
    ] = None
    tokenizer: Annotated[
        str | None, Meta(title="MODEL", description="take the tokenizer and chat template from this folder or id")
    ] = None
    hf_overrides: Annotated[
        dict[str, Any] | None, Meta(title="JSON", description="keys that replace those of config.json")
    ] = None
    quantization: Annotated[
        Literal["fp8"] | None, Meta(description="as --quantize, but a checkpoint that is quantised already is no error")
    ] = None
    quantize: Annotated[Literal["fp8"] | None, Meta(description="quantise a 16-bit checkpoint as it loads")] = None
    kv_dtype: Annotated[
        Literal["auto", "fp8"], Meta(description="the KV cache's type; fp8 nearly doubles its tokens")
    ] = "auto"
    trust_remote_code: Annotated[bool, Meta(description="run the checkpoint's own code for tokens and chats")] = False
    share_gpu: Annotated[bool, Meta(description="let several ranks share a GPU: for testing, and slow")] = False
    endpoint: Annotated[str | None, Meta(description="where clients connect: tcp://HOST:PORT or ipc://PATH")] = None
    max_model_len: Annotated[
        Count | None, Meta(description="context length: prompt and answer, in tokens (default: the model's)")
    ] = None
    max_running: Annotated[
        Count | None, Meta(description=f"requests a replica runs at once (GPU: {GPU_MAX_RUNNING}, CPU: 64)")
    ] = None
    max_step_tokens: Annotated[
        Count | None,
        Meta(description="chunked prefill: a replica's tokens in a step (GPU: 8192 / dp, at least 2048; CPU: 512)"),
    ] = None
    kv_tokens: Annotated[
        Count | None, Meta(description="tokens in a replica's KV cache (default: from free memory)")
    ] = None
    memory_fraction: Annotated[
        float, Meta(gt=0, le=1, description="the share of each GPU's memory to use (default: 0.92)")
    ] = 0.92
    page_size: Annotated[
        Literal[1, 2, 4, 8, 16, 32, 64, 128, 256] | None,
        Meta(description=f"tokens in a KV page (GPU: {GPU_PAGE_SIZE}, CPU: 16; DeepSeek-V4: 128)"),
    ] = None
    draft_tokens: Annotated[
        int, Meta(ge=0, le=8, description="speculative decoding (MTP): tokens drafted in each step (default: 0)")
    ] = 0
    deterministic: Annotated[
        bool, Meta(description="batch invariance: bitwise the same tokens and logprobs in any batch; slower")
    ] = False
    return_routed_experts: Annotated[
        bool, Meta(description="routing replay: record each token's experts, for the requests that ask")
    ] = False
    no_prefix_cache: Annotated[bool, Meta(description="turn off prefix caching, the reuse of earlier requests' KV")] = (
        False
    )
    no_cuda_graphs: Annotated[bool, Meta(description="run eagerly: launch every step kernel by kernel")] = False
    max_queue: Annotated[Count, Meta(description="samples that a client may have open (default: 65536)")] = 65536
    max_restarts: Annotated[
        int, Meta(ge=0, description="how often to replace dead or stuck workers and go on (default: 0)")
    ] = 0
    step_timeout: Annotated[
        Seconds | None, Meta(title="S", description="seconds after which a step counts as stuck (GPU: 120, CPU: 600)")
    ] = None
    start_timeout: Annotated[
        Seconds, Meta(title="S", description="start-up fails after this long without progress (default: 900)")
    ] = 900
    drain_timeout: Annotated[
        float, Meta(ge=0, le=10**9, title="S", description="how long open requests get after SIGTERM (default: 30)")
    ] = 30
    insecure: Annotated[bool, Meta(description="listen beyond loopback without LATENTSERVE_SECRET")] = False
    allow_admin: Annotated[bool, Meta(description="let clients profile, pause and change the weights")] = False
    chat_template: Annotated[str | None, Meta(title="FILE", description="a Jinja template to use for chat")] = None
    split_special_tokens: Annotated[
        bool, Meta(description="a special token's spelling in a chat's messages or tools stays text")
    ] = False
    http_port: Annotated[
        Annotated[int, Meta(ge=0, le=65535)] | None, Meta(description="also serve the OpenAI API; 0 picks a port")
    ] = None
    http_host: Annotated[str, Meta(title="HOST", description=f"where HTTP listens (default: {HTTP_HOST})")] = HTTP_HOST
    api_key: Annotated[str | None, Meta(title="KEY", description="the bearer token that HTTP requires")] = None
    served_model_name: Annotated[
        str | list[str] | None, Meta(title="NAME", description="the model's names over HTTP (default: MODEL)")
    ] = None
    ignore_fields: Annotated[
        str | list[str] | None, Meta(title="FIELD", description="fields of request bodies to drop, not to refuse")
    ] = None
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        Meta(description="the lowest level that is logged (default: info)"),
    ] = "info"
    log_format: Annotated[
        Literal["text", "json"], Meta(description="json writes one object a line, and nothing else (default: text)")
    ] = "text"
    log_text: Annotated[bool, Meta(description="put prompts and answers in the request log")] = False

    @property
    def hub(self) -> HubOptions:
        return HubOptions(self.revision, self.download_dir and os.path.abspath(os.path.expanduser(self.download_dir)))


class OneRankOptions(Options, frozen=True):
    """Those of `bench --one-rank`: only rank 0 of the layout starts. No other command or keyword can ask for it."""


def checked_options(values: dict[str, Any], kind: type[Options] = Options) -> Options:
    if isinstance(level := values.get("log_level"), str):
        values = values | {"log_level": level.lower()}
    values = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in values.items()}
    try:
        json.dumps(values.get("hf_overrides"), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise EngineError(f"bad option: `hf_overrides` must be JSON: {error}") from None
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        raise EngineError(f"bad option: {error}".replace("`$.", "`")) from None
