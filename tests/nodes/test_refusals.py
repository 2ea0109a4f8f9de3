"""What is refused before a node is waited for."""

import pytest

from latentserve import Client, EngineError
from latentserve.launch.cli.arguments import parse
from latentserve.launch.cli.main import run_command
from tests.serving.harness import start_engine

from .harness import free_address

TWO = "--tp 2 --nnodes 2 --node-rank 0 --dist-init-addr"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tp 2 --nnodes 2", "needs --node-rank and --dist-init-addr"),
        ("--node-rank 1", "needs --nnodes"),
        (f"{TWO} localhost", "is not HOST:PORT"),
        (f"{TWO} ADDRESS --node-rank 2", "not from 0 to 1"),
        (f"{TWO} ADDRESS --tp 3", "does not divide tp x dp = 3"),
        (f"{TWO} ADDRESS --max-restarts 1", "--max-restarts does not work on several nodes"),
        (f"{TWO} 0.0.0.0:PORT", "Set LATENTSERVE_SECRET .* or add --insecure"),
    ],
)
def test_bad_flags(flags, message, monkeypatch):
    monkeypatch.delenv("LATENTSERVE_SECRET", raising=False)
    flags = flags.replace("ADDRESS", address := free_address()).replace("PORT", address.split(":")[1])
    with pytest.raises(EngineError, match=message):
        run_command(parse(["serve", "demo", "--start-timeout", "1", *flags.split()]))


def test_an_endpoint_beyond_loopback_needs_the_secret(monkeypatch):
    monkeypatch.delenv("LATENTSERVE_SECRET", raising=False)
    with pytest.raises(EngineError, match=r"cannot listen at tcp://\*:\*: .*--insecure"):
        start_engine(endpoint="tcp://*:*")


def test_a_short_secret():
    with pytest.raises(EngineError, match="16 characters or more"):
        Client(f"tcp://{free_address()}", secret="short")
