"""The HTTP process as a client. It logs its requests itself, and answers for its own slow readers."""

import hashlib
import os

from latentserve.async_client import AsyncClient
from latentserve.runtime.settings import Settings


def relay_id(settings: Settings) -> bytes:
    """Its ZeroMQ routing id, which no remote client can know."""
    return b"http-" + hashlib.sha256(os.fsencode(settings.private_dir)).digest()[:8]


def relay_client(settings: Settings) -> AsyncClient:
    """Make only one."""
    client = AsyncClient(settings.owner_address)
    client._routing_id = relay_id(settings)
    return client
