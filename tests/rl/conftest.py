import pytest

pytest.register_assert_rewrite(
    "tests.models.harness", "tests.distributed.scenarios", "tests.rl.scenarios", "tests.rl.replay"
)


@pytest.fixture(scope="package")
def other(tmp_path_factory):
    from tests.tiny import write_tiny

    return write_tiny("v3", tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture(scope="package")
def started(tiny, tmp_path_factory):
    """A server, and its scores with the weights that it started on."""
    from tests.serving.harness import start_engine

    from .scenarios import scores

    endpoint = f"ipc://{tmp_path_factory.mktemp('rl')}/socket"
    options = {"allow_admin": True, "http_port": 0, "api_key": "key", "return_routed_experts": True}
    with start_engine(tiny("v3"), dp=2, endpoint=endpoint, **options) as engine:
        yield engine, scores(engine)


@pytest.fixture
def server(started, tiny):
    started[0].wake()
    started[0].update_weights(tiny("v3"), version=0)
    started[0].resume()
    return started[0]


@pytest.fixture
def fresh(started):
    return started[1]
