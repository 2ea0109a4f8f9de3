"""An engine that cannot start says why, and leaves nothing behind."""

import shutil
import socket

import psutil
import pytest

from latentserve import EngineError
from latentserve.demo import CHECKPOINT
from tests.injection import injected

from .faults import break_links
from .harness import ANSWER, GREEDY, PROMPT, start_engine


@pytest.fixture
def refused(engine):
    """Asserts that an engine with these options fails to start. The running one is unharmed."""
    children = psutil.Process().children()

    def refused(reason, model="demo", **options):
        with pytest.raises(EngineError, match=reason):
            start_engine(model, **options)
        assert psutil.Process().children() == children

    yield refused
    assert engine.generate(PROMPT, GREEDY).text == ANSWER


def test_a_taken_address_fails_before_the_weights_are_looked_at(engine, refused, tmp_path):
    shutil.copy(CHECKPOINT / "config.json", tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused("already in use", tmp_path, endpoint=f"tcp://127.0.0.1:{taken.getsockname()[1]}")
    refused("already in use", tmp_path, endpoint=engine.endpoint)


def test_a_file_at_the_socket_path_is_kept(refused, tmp_path):
    (tmp_path / "notes").write_text("mine")
    refused("not a socket", endpoint=f"ipc://{tmp_path}/notes")
    assert (tmp_path / "notes").read_text() == "mine"


@pytest.mark.parametrize("endpoint", ["5757", "inproc://a", "http://127.0.0.1:0", "tcp://127.0.0.1:65536", "ipc://"])
def test_a_bad_address(refused, endpoint):
    refused("tcp://HOST:PORT or ipc://PATH", endpoint=endpoint)


@pytest.mark.parametrize("options", [{"tp": 0}, {"dp": "2"}, {"dtype": "int4"}, {"kv_token": 1}], ids=str)
def test_a_bad_option(refused, options):
    refused(f"`{next(iter(options))}`", **options)


@pytest.mark.parametrize("option", ["http_host", "api_key", "served_model_name"])
def test_an_http_option_is_not_ignored_without_a_port(refused, option):
    refused(f"--{option.replace('_', '-')}.* need --http-port", **{option: "localhost"})


def test_deterministic_mode_is_refused_on_the_cpu(refused):
    refused("--deterministic needs a GPU", deterministic=True)


def test_a_path_that_is_no_model(refused, tmp_path):
    refused("has no config.json", tmp_path)
    refused("is not a folder", tmp_path / "missing")
    refused("is not a folder", CHECKPOINT / "config.json")
    refused("is not a folder", "")


@pytest.mark.parametrize("number", ["NaN", "Infinity", "1e999"])
def test_a_config_with_a_number_that_is_not_finite(refused, tmp_path, number):
    (tmp_path / "config.json").write_text((CHECKPOINT / "config.json").read_text().replace("2.5", number))
    refused("config.json .* routed_scaling_factor is", tmp_path)


@pytest.mark.parametrize("dp", [1, pytest.param(2, marks=pytest.mark.full)], ids=["all ranks", "a replica"])
def test_a_broken_link_is_reported_before_the_weights_are_read(refused, tmp_path, dp):
    with injected(break_links, ranks=2, loaded=tmp_path / "loaded"):
        refused("the link is down", tp=2, dp=dp)
    assert not (tmp_path / "loaded").exists()


def test_a_broken_tokenizer(refused, tmp_path):
    shutil.copy(CHECKPOINT / "config.json", tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    refused("tokenizer .* cannot be read", tmp_path)
