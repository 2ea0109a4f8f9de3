"""Prompts that are given as embeddings."""

import msgspec
import numpy as np
import pytest
import torch
import zmq

from latentserve import ContextLengthError, RequestError
from latentserve.protocol import Generate, PromptEmbeds, Refused
from tests.models.harness import case, random_tokens, sampled
from tests.serving.harness import start_engine
from tests.tiny.references import reference_model

from .replay import SIZES, check_embeds

WIDTH = 80


@pytest.mark.parametrize("setup", [case("v3", 2, 2, 2, full=True), case("granite", 2, 1, 0, full=True)])
def test_logprobs_are_those_of_inputs_embeds(tiny, setup):
    kind, tp, dp, drafts = setup
    with start_engine(tiny(kind), tp=tp, dp=dp, draft_tokens=drafts, **SIZES) as engine:
        check_embeds(engine, tiny(kind))


def test_the_tables_own_rows_answer_as_their_ids_and_are_cached_apart(server, tiny):
    ids = random_tokens(40, "table")
    embeds = reference_model(str(tiny("v3"))).get_input_embeddings()(torch.tensor(ids))  # it requires a gradient
    changed = embeds.detach().clone()
    changed[20, -1] += 1e-3
    prompts = [np.array(ids), embeds, embeds.detach().numpy().copy(order="F"), changed]
    outputs = [server.generate(prompt, sampled(4)) for prompt in prompts]
    assert [output.cached_tokens for output in outputs] == [0, 0, 32, 16]
    for output in outputs[1:3]:
        assert output.token_ids == outputs[0].token_ids
        assert output.logprobs == pytest.approx(outputs[0].logprobs, abs=1e-5)
    cut = server.generate(embeds, sampled(4, truncate_prompt_tokens=7))
    assert cut.logprobs == pytest.approx(server.generate(ids[-7:], sampled(4)).logprobs, abs=1e-5)


def spoiled(dtype, value):
    embeds = torch.full((3, WIDTH), torch.finfo(dtype).max, dtype=dtype)
    embeds[2, 5] = value
    return embeds


def test_refusals(server):
    for prompt, fields, reason in (
        (torch.zeros(3, WIDTH + 1), {}, "prompt_embeds: they are 81 wide, and the model's are 80"),
        (torch.zeros(0, WIDTH), {}, "prompt_embeds: has no tokens"),
        (torch.zeros(1, 3, WIDTH), {}, r"prompt_embeds: give \[tokens, hidden size\], not \[1, 3, 80\]"),
        (torch.zeros(1).expand(1 << 20, WIDTH), {}, "prompt_embeds: they are larger than the 64 MiB"),
        (torch.zeros(3, WIDTH), {"prompt_logprobs": 0}, "prompt_logprobs: a prompt of embeddings"),
        (spoiled(torch.float32, torch.nan), {}, "prompt_embeds: row 2 holds NaN"),
        (spoiled(torch.bfloat16, -torch.inf), {}, "prompt_embeds: row 2 holds NaN"),
        (spoiled(torch.float16, torch.inf), {}, "prompt_embeds: row 2 holds NaN"),
    ):
        with pytest.raises(RequestError, match=reason):
            server.generate(prompt, sampled(1, **fields))
    with pytest.raises(ContextLengthError, match="the prompt has 3000"):
        server.generate(torch.zeros(3000, WIDTH), sampled(1))


@pytest.mark.parametrize(("size", "prompt", "reason"), [(7, None, "take 320 bytes"), (320, [5], "exclude a prompt")])
def test_refusals_on_the_wire(server, size, prompt, reason):
    request = Generate(1, prompt, prompt_embeds=PromptEmbeds((1, WIDTH), "float32", bytes(size)))
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger, socket.rcvtimeo = 0, 60_000
        socket.connect(server.endpoint)
        socket.send(msgspec.msgpack.encode(request))
        [refused] = msgspec.msgpack.decode(socket.recv(), type=list[Refused])
    assert refused.field == "prompt_embeds" and reason in refused.reason
