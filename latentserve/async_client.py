"""The asyncio client."""

import asyncio
import os
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import aclosing
from typing import Any, Literal, Protocol, Self

import msgspec

from . import protocol
from ._connection import Connection, check_timeout, time_limit
from ._embeds import is_embeds, packed_embeds
from ._secret import read_secret
from .errors import EngineError, RequestError
from .params import SamplingParams
from .protocol import DEFAULT_ENDPOINT, Delta, ExpertLoad, Generate, GetStats, Output, Request, Stats


class Array(Protocol):
    """NumPy's or torch's: token ids, or embeddings as [tokens, hidden size]."""

    def tolist(self) -> Any: ...


Prompt = str | list[int] | Array
Messages = list[dict[str, Any]]
BATCH_LANES = 16384  # the prompts of a batch that are open at once


class AsyncClient:
    """For use within one event loop. Cancelling a call aborts its requests.

    A call waits for an engine that is still loading, and raises `EngineError` if nothing listens at
    `endpoint` within `connect_timeout` seconds. One that outlasts its `timeout` raises `TimeoutError`:
    a request is then aborted, but a command such as `pause` may still take effect.
    A program that serves several users names each as the `caller`, and the engine has them take turns.
    Over TCP, `secret` must be the server's LATENTSERVE_SECRET. By default it is this process's; "" is none.
    """

    def __init__(
        self, endpoint: str = DEFAULT_ENDPOINT, *, connect_timeout: float = 10.0, secret: str | None = None
    ) -> None:
        self.endpoint = endpoint
        self._connect_timeout = connect_timeout
        self._secret = read_secret(secret) if str(endpoint).startswith("tcp://") else ""
        self._connection: Connection | None = None
        self._closed = False
        self._aborts = 0
        self._routing_id = b""

    async def wait_ready(self, timeout: float | None = None) -> None:
        """Wait until an engine is there and warm. After a failure, a timeout waits for its successor."""
        connection = self._connect()
        try:
            async with asyncio.timeout(timeout):
                if timeout is not None or not connection.failure:
                    await connection.wait_connected(None)
                await self.stats()
        except TimeoutError:
            late = f"no engine was ready at {self.endpoint} within {timeout:g} s{connection.handshakes.hint}"
            raise EngineError(connection.failure or late) from None

    async def generate(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        timeout: float | None = None,
        caller: str = "",
        request_id: str | None = None,
    ) -> Output:
        return await collect(self._deltas(params, timeout, caller=caller, request_id=request_id, prompt=prompt))

    async def chat(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        *,
        timeout: float | None = None,
        caller: str = "",
        request_id: str | None = None,
        **body: Any,
    ) -> Output:
        """`body` takes the other fields of an HTTP chat request, such as `tools` and `response_format`."""
        return await collect(
            self._deltas(params, timeout, caller=caller, request_id=request_id, messages=messages, body=body or None)
        )

    def stream(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        timeout: float | None = None,
        caller: str = "",
        request_id: str | None = None,
    ) -> AsyncGenerator[Delta, None]:
        """Deltas as they come. Leaving the loop aborts the request."""
        return self._deltas(params, timeout, caller=caller, request_id=request_id, prompt=prompt, stream=True)

    def stream_chat(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        *,
        timeout: float | None = None,
        caller: str = "",
        request_id: str | None = None,
        **body: Any,
    ) -> AsyncGenerator[Delta, None]:
        return self._deltas(
            params, timeout, caller=caller, request_id=request_id, messages=messages, body=body or None, stream=True
        )

    async def generate_batch(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        progress: bool = False,
        timeout: float | None = None,
    ) -> list[Output]:
        """Outputs in the order of the prompts. If one is refused, the rest are aborted.

        A batch may be larger than the server's queue.
        """
        check_timeout(timeout)
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise RequestError("give a list of prompts, or call generate", field="prompts")
        prompts = list(prompts)
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise RequestError(f"{len(each)} were given for {len(prompts)} prompts", field="params")
        bar = None
        if progress:
            from tqdm import tqdm

            bar = tqdm(total=len(prompts), unit="prompt")

        unsent = deque(range(len(prompts)))
        outputs = {}
        lanes = min(len(prompts), BATCH_LANES)
        aborts = self._aborts

        async def run_lane() -> None:
            """Sends prompts one after another. A full queue closes the lane, unless it is the last."""
            nonlocal lanes
            while unsent:
                index = unsent.popleft()
                try:
                    aborted = self._aborts > aborts
                    outputs[index] = (
                        _unsent(each[index]) if aborted else await self.generate(prompts[index], each[index])
                    )
                except RequestError as error:
                    if error.code != "busy" or lanes == 1:
                        reason = f"{error.reason} (number {index} of the batch)"
                        raise error.reworded(reason=reason) from None
                    unsent.append(index)
                    break
                if bar is not None:
                    bar.update()
            lanes -= 1

        tasks = [asyncio.create_task(run_lane()) for _ in range(lanes)]
        try:
            async with time_limit(timeout):
                await asyncio.gather(*tasks)
            return [outputs[index] for index in range(len(prompts))]
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            if bar is not None:
                bar.close()

    async def stats(self, *, timeout: float | None = None) -> Stats:
        return await self._ask(GetStats, timeout)

    async def start_profile(self, folder: str | os.PathLike[str], *, timeout: float | None = None) -> None:
        """Have every worker record a torch profiler trace, for `folder` on the server's machine."""
        await self._ask(lambda request_id: protocol.StartProfile(request_id, os.fspath(folder)), timeout)

    async def stop_profile(self, *, timeout: float | None = None) -> list[str]:
        """Write the traces, and return their paths by rank."""
        return (await self._ask(protocol.StopProfile, timeout)).files

    async def abort(self, request_id: str | None = None) -> None:
        """End this client's open requests, or those that were given this `request_id`.

        Their calls return what they have, with the finish reason "abort".
        """
        self._aborts += request_id is None
        self._connect().abort_all(request_id)

    async def abort_all(self, *, timeout: float | None = None) -> None:
        """`abort`, for the requests of every client and of HTTP."""
        await self._ask(protocol.AbortAll, timeout)

    async def update_weights(
        self,
        folder: str | os.PathLike[str],
        *,
        partial: bool = False,
        version: str | int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Load a checkpoint of the same model, in place. With `partial` it may hold any of the tensors."""
        name = None if version is None else str(version)
        await self._command(protocol.UpdateWeights(0, os.fspath(folder), partial, name), timeout)

    async def flush_cache(self, *, timeout: float | None = None) -> None:
        await self._ask(protocol.FlushCache, timeout)

    async def pause(self, *, timeout: float | None = None) -> None:
        """Returns once the steps in flight are over. Requests wait until `resume`."""
        await self._ask(protocol.Pause, timeout)

    async def resume(self, *, timeout: float | None = None) -> None:
        await self._ask(protocol.Resume, timeout)

    async def sleep(self, *, weights: Literal["copy", "drop", "keep"] = "copy", timeout: float | None = None) -> None:
        """Give back the KV cache's memory, and copy the weights to the host, drop or keep them. Requests wait."""
        await self._command(protocol.Sleep(0, weights), timeout)

    async def wake(self, *, weights: bool = True, cache: bool = True, timeout: float | None = None) -> None:
        """Requests run once both are awake. An update needs only the weights."""
        await self._command(protocol.Wake(0, weights, cache), timeout)

    async def expert_load(self, *, timeout: float | None = None) -> ExpertLoad:
        return (await self._ask(protocol.GetExpertLoad, timeout)).load

    async def rebalance_experts(self, *, timeout: float | None = None) -> int:
        """Even out `expert_load` over the ranks, and return how many experts were moved or copied."""
        return (await self._ask(protocol.RebalanceExperts, timeout)).moved

    async def close(self) -> None:
        """Abort open requests and release the socket."""
        self._closed = True
        connection, self._connection = self._connection, None
        if connection:
            await connection.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _consult(self, question: Any) -> Any:
        return (await self._ask(lambda request_id: protocol.Consult(request_id, question), None)).answer

    def _connect(self) -> Connection:
        if self._closed:
            raise EngineError("the client was closed")
        if self._connection is None:
            self._connection = Connection(self.endpoint, self._secret, self._routing_id)
        if self._connection.loop is not asyncio.get_running_loop():
            raise EngineError("an AsyncClient belongs to the event loop that first used it; make one for each loop")
        return self._connection

    async def _exchange(
        self, make_request: Callable[[int], Request], timeout: float | None, name: str | None = None
    ) -> AsyncGenerator[Any, None]:
        check_timeout(timeout)
        async with aclosing(self._connect().exchange(make_request, self._connect_timeout, timeout, name)) as replies:
            async for reply in replies:
                yield reply

    async def _ask(self, make_request: Callable[[int], Request], timeout: float | None) -> Any:
        [reply] = [reply async for reply in self._exchange(make_request, timeout)]
        return reply

    async def _command(self, action: Request, timeout: float | None) -> None:
        await self._ask(lambda request_id: msgspec.structs.replace(action, id=request_id), timeout)

    def _deltas(
        self, params: SamplingParams | None, timeout: float | None = None, request_id: str | None = None, **fields: Any
    ) -> AsyncGenerator[Delta, None]:
        """`fields` are those of `Generate`."""
        if not isinstance(params, SamplingParams | None):
            raise RequestError(f"expected SamplingParams, got {type(params).__name__}", field="params")
        for field in ("prompt", "messages"):
            if fields.get(field, "") is None:  # the server could not tell which of the two was meant
                raise RequestError("is empty", field=field)
        if is_embeds(fields.get("prompt")):
            fields["prompt_embeds"] = packed_embeds(fields.pop("prompt"))
        return self._exchange(
            lambda number: Generate(number, params=params or SamplingParams(), **fields), timeout, request_id
        )


def _unsent(params: SamplingParams | None) -> Output:
    return _output([Delta(0, index, finish_reason="abort") for index in range(params.n if params else 1)])


async def collect(deltas: AsyncGenerator[Delta, None]) -> Output:
    return _output(sorted([delta async for delta in deltas], key=lambda delta: delta.index))


def _output(whole: list[Delta]) -> Output:
    """Of an unstreamed request, where each delta is a whole sample."""
    shared = [field for field in Output.__struct_fields__ if field not in ("samples", "weight_versions")]
    samples = [
        Output(weight_versions=dict(delta.weight_versions), **{field: getattr(delta, field) for field in shared})
        for delta in whole
    ]
    return msgspec.structs.replace(samples[0], samples=samples)
