"""What `status` and `bench` share to reach a server by its URL."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import msgspec

from latentserve.errors import EngineError

CONNECT_SECONDS = 10
LONGEST_LINE = 1 << 24  # of a stream


def is_url(address: str) -> bool:
    """Or else it is for the SDK's socket."""
    if "://" not in address:
        raise EngineError(f"{address!r} is not an address like http://HOST:PORT, tcp://HOST:PORT or ipc://PATH")
    return address.lower().startswith(("http://", "https://"))


class HttpServer:
    def __init__(self, url: str, api_key: str | None) -> None:
        self.root = re.sub(r"(/v1(/models|(/chat)?/completions)?)?/*$", "", url, count=1)
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

    def session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
            read_bufsize=LONGEST_LINE,
        )

    @contextlib.asynccontextmanager
    async def reaching(self, seconds: float) -> AsyncIterator[aiohttp.ClientSession]:
        """A session for short questions, whose failures end the command."""
        try:
            async with asyncio.timeout(seconds), self.session() as session:
                yield session
        except TimeoutError:
            raise EngineError(f"{self.root} does not answer; it may still be loading") from None
        except aiohttp.ClientError as error:
            raise EngineError(f"cannot reach {self.root}: {error}") from None

    async def get(self, session: aiohttp.ClientSession, route: str, kind: Any) -> Any:
        """None if the server lacks the route, or answers with another `kind` of thing."""
        async with session.get(self.root + route) as response:
            if response.status in (401, 403):
                raise EngineError(f"{self.root} answers {await complaint(response)}; give its key with --api-key")
            if response.status >= 500:
                raise EngineError(f"{self.root} answers {await complaint(response)}")
            with contextlib.suppress(msgspec.DecodeError):
                return msgspec.json.decode(await response.read(), type=kind) if response.ok else None
        return None


async def complaint(response: aiohttp.ClientResponse) -> str:
    body = await response.read()
    try:
        return f"{response.status}: {error_message(msgspec.json.decode(body))}"
    except (msgspec.DecodeError, UnicodeError):
        return f"{response.status}: {response.reason}"


def error_message(body: Any) -> str:
    for key in ("error", "message", "detail"):
        if isinstance(body, dict) and key in body:
            body = body[key]
    return " ".join(str(body).split())[:300]
