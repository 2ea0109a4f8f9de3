"""CURVE for ZeroMQ's TCP sockets, from a secret that both ends know.

The listener's key pair is derived from the secret. CURVE never sends the listener's public key, and a peer's first
message is a box made with it. So only a holder of the secret gets past the handshake, on either side.
"""

import functools
import hashlib
import ipaddress
import os
from typing import Any

import zmq
from zmq.utils import z85

from .errors import EngineError

VARIABLE = "LATENTSERVE_SECRET"
SHORTEST = 16
HANDSHAKE_FAILURES = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
MISMATCH = f"{VARIABLE} must be the same on both sides, or unset on both"
HANG_UPS = 10  # in a row. A listener answers a wrong key by hanging up, but so does one that is just ending


def read_secret(given: str | None = None) -> str:
    """Empty if there is none."""
    secret = os.environ.get(VARIABLE, "") if given is None else given
    if not isinstance(secret, str) or 0 < len(secret) < SHORTEST:
        raise EngineError(f"{VARIABLE} must be text of {SHORTEST} characters or more; try `openssl rand -hex 32`")
    return secret


@functools.cache
def _private_key(secret: str) -> bytes:
    return z85.encode(hashlib.scrypt(os.fsencode(secret), salt=b"latentserve", n=2**14, r=8, p=1, dklen=32))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "lo"


def check_exposure(host: str, insecure: bool) -> None:
    """`host` is a number, an interface or `*`."""
    if not (read_secret() or insecure or is_loopback(host)):
        raise EngineError(
            f"{host} is beyond loopback, so others could read and send messages. Set {VARIABLE} to the same random "
            "text for every node and client, or add --insecure"
        )


def guard_listener(socket: Any) -> None:
    """For the addresses that it binds from now on, which must be TCP."""
    if secret := read_secret():
        socket.curve_secretkey = _private_key(secret)
        socket.curve_server = True


def guard_caller(socket: Any, endpoint: str, secret: str | None = None) -> bool:
    """Call before `connect`. Returns whether the link will be encrypted."""
    if not endpoint.startswith("tcp://") or not (secret := read_secret(secret)):
        return False
    socket.curve_serverkey = zmq.curve_public(_private_key(secret))
    socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
    return True


class Handshakes:
    """Tells from a caller's monitor events that the listener has another secret."""

    def __init__(self, encrypted: bool) -> None:
        self._encrypted = encrypted
        self._hang_ups = 0

    @property
    def hint(self) -> str:
        """For a timeout's message. A caller without a secret may see only hang-ups, as it would from a proxy
        whose server is still to start, so it keeps trying."""
        return f". Something there hangs up: if it is an engine, {MISMATCH}" if self._hang_ups else ""

    def is_refusal(self, event: int) -> bool:
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._hang_ups = 0
        elif event == zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL:
            self._hang_ups += 1
            return self._encrypted and self._hang_ups >= HANG_UPS
        return event == zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
