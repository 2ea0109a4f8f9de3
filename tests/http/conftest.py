import logging

import pytest

from tests.injection import injected
from tests.serving.harness import free_endpoint, wait_for

from .harness import NAME, serving
from .probes import tighten_limits
from .templates import DEEPSEEK_V31


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """Greedy unless a request says otherwise, by its generation_config.json."""
    options = {"draft_tokens": 1, "log_level": "info", "endpoint": free_endpoint()}  # so the SDK's requests are logged
    with serving(tmp_path_factory.mktemp("http"), DEEPSEEK_V31, **options) as server:
        yield server


@pytest.fixture(scope="package")
def tight(tmp_path_factory):
    """With limits that a test can reach, two names, fields to ignore, and text in its log."""
    options = {"max_queue": 300, "max_running": 4, "served_model_name": [NAME, "alias"], "log_text": True}
    options["ignore_fields"] = ["colour", "stop_token_ids", "thinking.keep", "tools.function.cache_control"]
    with (
        injected(tighten_limits, role="http", seconds=1.5, held_bytes=1 << 20, held_logprobs=6000),
        serving(tmp_path_factory.mktemp("tight"), DEEPSEEK_V31, log_level="info", **options) as server,
    ):
        yield server


@pytest.fixture
def logged(caplog):
    """Waits for the request lines that have these fields, and gives their records."""
    caplog.set_level(logging.INFO, "latentserve")

    def lines(**fields):
        records = [each for each in caplog.records if each.name.endswith("request_log")]
        return [each for each in records if fields.items() <= each.figures.items()]

    return lambda **fields: wait_for(lambda: lines(**fields), 20)
