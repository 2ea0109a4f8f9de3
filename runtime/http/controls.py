"""The routes by which RL frameworks control an SGLang server, under its names. docs/rl.md lists them."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from latentserve import protocol
from latentserve.errors import RequestError
from latentserve.protocol import SendWeights, TensorSpec
from latentserve.runtime.chat.bodies import Json, checked

from .backend import Backend
from .delivery import json_response
from .errors import ApiError
from .intake import decoded

B = TypeVar("B")
Tag = Literal["weights", "kv_cache", "cuda_graph"]

GROUP = "weight_update_group"  # SGLang's default
DTYPES = {  # torch's names, and safetensors'
    "float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3", "float8_e8m0fnu": "F8_E8M0",
    "int64": "I64", "int32": "I32", "int8": "I8", "uint8": "U8",
}  # fmt: skip


class _Body(msgspec.Struct, kw_only=True):
    """Frameworks send fields for their own patches of SGLang, so unknown ones pass."""


class _Abort(_Body):
    rid: str = ""
    abort_all: bool = False


class _Pause(_Body):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class _Memory(_Body):
    tags: list[Tag] | None = None

    def has(self, tag: Tag) -> bool:
        return not self.tags or tag in self.tags


class _Profile(_Body):
    output_dir: str
    start_step: None = None  # a trace lasts until /stop_profile
    num_steps: None = None


class _Leave(_Body):
    group_name: str = GROUP


class _Join(_Leave, kw_only=True):
    master_address: str
    master_port: int
    rank_offset: int
    world_size: int
    backend: Literal["nccl", "gloo"] = "nccl"


class _Update(_Body):
    weight_version: str | None = None
    abort_all_requests: bool = False


class _FromDisk(_Update, kw_only=True):
    model_path: str
    load_format: Literal["auto", "safetensors"] = "auto"


class _Tensors(_Update, kw_only=True):
    names: list[str]
    dtypes: list[str]
    shapes: list[tuple[int, ...]]
    load_format: None = None  # the others pack tensors in ways of their own

    def specs(self, offsets: list[int]) -> list[TensorSpec]:
        if len({len(self.names), len(self.dtypes), len(self.shapes), len(offsets)}) > 1:
            raise RequestError("the lists of a bucket must have one length", field="names")
        dtypes = [DTYPES.get(dtype.removeprefix("torch."), dtype) for dtype in self.dtypes]
        return list(map(TensorSpec, self.names, dtypes, self.shapes, offsets))


class _FromGroup(_Tensors, kw_only=True):
    group_name: str = GROUP


class _FromBuffer(_Tensors, kw_only=True):
    cuda_ipc: Annotated[bytes, Meta(min_length=64, max_length=64)]  # in base64
    offsets: list[int]


class ControlRoutes:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._client = backend.client
        self._updating = asyncio.Lock()  # to the engine this process is one client, which has one update at a time
        self._cache_released = False
        get = ["GET"]
        both = ["GET", "POST"]
        self.table = [
            self._route("/abort_request", _Abort, self._abort),
            self._route("/pause_generation", _Pause, self._pause),
            self._route("/continue_generation", _Body, lambda _: self._client.resume()),
            self._route("/flush_cache", _Body, lambda _: self._client.flush_cache(), both),
            self._route("/release_memory_occupation", _Memory, self._release),
            self._route("/resume_memory_occupation", _Memory, self._resume),
            self._route("/init_weights_update_group", _Join, self._join),
            self._route("/destroy_weights_update_group", _Leave, self._leave),
            self._route("/update_weights_from_disk", _FromDisk, self._from_disk),
            self._route("/update_weights_from_distributed", _FromGroup, self._from_group),
            self._route("/update_weights_from_tensor", _FromBuffer, self._from_buffer),
            self._route("/post_process_weights", _Body, self._post_process),
            self._route("/get_weight_version", _Body, self._model_info, get),
            self._route("/model_info", _Body, self._model_info, get),
            self._route("/server_info", _Body, self._server_info, get),
            self._route("/get_server_info", _Body, self._server_info, get),
            self._route("/start_profile", _Profile, lambda body: self._client.start_profile(body.output_dir)),
            self._route("/stop_profile", _Body, self._stop_profile),
            self._route("/v1/loads", _Body, self._loads, get),
        ]

    def _route(
        self, path: str, kind: type[B], act: Callable[[B], Awaitable[Json | None]], methods: list[str] | None = None
    ) -> Route:
        async def respond(request: Request) -> Response:
            exchange = request.state.exchange
            if "origin" in exchange.headers:  # any page that the user opens can post to a server without a key
                raise ApiError(403, "a web page may not control the server")
            content = await self._backend.intake.read(request, exchange)
            try:
                body = await self._backend.intake.off_loop(exchange, len(content), lambda: _read(content, kind))
                return json_response(await act(body) or {"success": True, "message": ""})
            except RequestError as error:
                refusal = ApiError.of(error)
                exchange.note_error(refusal)
                return json_response({"success": False, "message": str(refusal)} | refusal.body, refusal.status)

        return Route(path, respond, methods=methods or ["POST"])

    async def _abort(self, body: _Abort) -> None:
        if not body.abort_all and not body.rid:
            raise RequestError("give this, or abort_all", field="rid")
        await (self._client.abort_all() if body.abort_all else self._client.abort(body.rid))

    async def _pause(self, body: _Pause) -> None:
        await self._client.pause()
        if body.mode == "abort":
            await self._client.abort_all()

    async def _release(self, body: _Memory) -> None:
        """The graphs go with the cache, and the cache also goes with the weights."""
        if body.has("weights") or body.has("kv_cache"):
            await self._client.sleep(weights="drop" if body.has("weights") else "keep")
            self._cache_released |= body.has("kv_cache")

    async def _resume(self, body: _Memory) -> None:
        cache = body.has("kv_cache") or (body.has("weights") and not self._cache_released)
        await self._client.wake(weights=body.has("weights"), cache=cache)
        self._cache_released &= not cache

    async def _join(self, body: _Join) -> None:
        join = protocol.JoinGroup(
            0,
            name=body.group_name,
            host=body.master_address,
            port=body.master_port,
            first_rank=body.rank_offset,
            world_size=body.world_size,
            backend=body.backend,
        )
        await self._client._command(join, None)

    async def _leave(self, body: _Leave) -> None:
        await self._client._command(protocol.LeaveGroup(0, body.group_name), None)

    async def _from_disk(self, body: _FromDisk) -> None:
        await self._update(body, protocol.UpdateWeights(0, body.model_path, weight_version=body.weight_version))

    async def _from_group(self, body: _FromGroup) -> None:
        await self._one_bucket(body, SendWeights(0, body.specs([0] * len(body.names)), group=body.group_name))

    async def _from_buffer(self, body: _FromBuffer) -> None:
        await self._one_bucket(body, SendWeights(0, body.specs(body.offsets), cuda_ipc=body.cuda_ipc))

    async def _one_bucket(self, body: _Update, bucket: SendWeights) -> None:
        """Nothing says which call is a framework's last, so each is an update of its own."""
        await self._update(
            body, protocol.BeginUpdate(0, body.weight_version, partial=True), bucket, protocol.EndUpdate(0)
        )

    async def _update(self, body: _Update, *actions: protocol.Admin) -> None:
        if body.abort_all_requests:
            await self._client.abort_all()
        async with self._updating:
            try:
                for action in actions:
                    await self._client._command(action, None)
            except RequestError as error:  # a malformed bucket never reaches the workers, who would keep waiting
                await self._client._command(protocol.EndUpdate(0, failure=error.reason), None)
                raise

    async def _post_process(self, _: _Body) -> None:
        """slime has SGLang unpack and repack quantised weights around an update. Here they are packed as they come."""

    async def _model_info(self, _: _Body) -> Json:
        stats = await self._backend.stats()
        return {"model_path": stats.model, "is_generation": True, "weight_version": stats.weight_version}

    async def _server_info(self, _: _Body) -> Json:
        """SGLang's `tp_size` counts all ranks, and slime sizes its process group by it."""
        stats = await self._backend.stats()
        dp = len(stats.replicas)
        sizes = {"tp_size": stats.tp * dp, "dp_size": dp, "ep_size": stats.ep, "pp_size": 1}
        return {"model_path": stats.model, "enable_dp_attention": dp > 1} | sizes

    async def _stop_profile(self, _: _Body) -> Json:
        return {"success": True, "message": "", "files": await self._client.stop_profile()}

    async def _loads(self, _: _Body) -> Json:
        replicas = enumerate((await self._backend.stats()).replicas)
        loads = [{"dp_rank": at, "num_running_reqs": it.running, "num_waiting_reqs": it.waiting} for at, it in replicas]
        return {"loads": loads}


def _read(content: bytes, kind: type[B]) -> B:
    given = {name: value for name, value in decoded(content or b"{}", takes_ids=False).items() if value is not None}
    if "serialized_named_tensors" in given:
        reason = "is a pickle, which is never read; give names, dtypes, shapes, offsets and cuda_ipc"
        raise RequestError(reason, field="serialized_named_tensors")
    return checked(given, kind)
