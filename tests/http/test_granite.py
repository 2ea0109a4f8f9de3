"""A trained model calls a tool and uses its result, through each agent API."""

import json

import pytest

from tests.serving.harness import start_engine

from .harness import KEY, NAME, WEATHER, Server, user
from .test_messages import as_anthropic, client_of
from .test_responses import flat

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = user("What is the weather in Oslo?")
REPORT = '{"temperature_celsius": 17, "sky": "rain"}'
PATIENT = {"model": NAME, "timeout": 900}


@pytest.fixture(scope="module")
def granite():
    with start_engine(GRANITE, http_port=0, api_key=KEY, served_model_name=NAME, max_model_len=1024) as engine:
        yield Server(engine, None)


def test_a_round_trip_with_responses(granite):
    fields = PATIENT | {"tools": [flat(WEATHER)], "temperature": 0, "max_output_tokens": 50}
    with granite.openai.responses.stream(input=QUESTION, **fields) as stream:
        [call] = stream.get_final_response().output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Oslo"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": REPORT}
    assert "17" in granite.openai.responses.create(input=[*QUESTION, call, result], **fields).output_text


def test_a_round_trip_with_messages(granite):
    fields = PATIENT | {"tools": [as_anthropic(WEATHER)], "extra_body": {"temperature": 0}, "max_tokens": 50}
    with client_of(granite) as client:
        [call] = client.messages.create(messages=QUESTION, **fields).content
        assert (call.name, call.input) == ("get_weather", {"city": "Oslo"})
        result = {"type": "tool_result", "tool_use_id": call.id, "content": REPORT}
        history = [*QUESTION, {"role": "assistant", "content": [call]}, *user([result])]
        assert "17" in client.messages.create(messages=history, **fields).content[0].text
