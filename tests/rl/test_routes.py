"""SGLang's routes, called as slime and verl call them."""

import base64
import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import httpx
import numpy as np
import pytest
import torch.distributed as dist

from latentserve import SamplingParams
from latentserve.runtime.http.apis.generate import GenerateBody
from tests.http.test_fuzz import mutated
from tests.serving.harness import start_engine, wait_for

from .replay import reference_choices
from .scenarios import scores, stacked

PROMPT = [5, 6, 7, 8]
SAMPLING = {  # as slime sends them
    "temperature": 1.0, "top_p": 1.0, "top_k": -1, "max_new_tokens": 4, "stop": None, "stop_token_ids": None,
    "skip_special_tokens": False, "no_stop_trim": True, "spaces_between_special_tokens": False, "sampling_seed": 3,
}  # fmt: skip


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.http_url, headers={"authorization": "Bearer key"}, timeout=120) as http:
        yield http


@pytest.fixture
def post(http):
    def post(path, status=200, **body):
        response = http.post(path, json=body)
        assert response.status_code == status, response.text
        return response.json()

    return post


def test_generate_gives_what_the_sdk_does(server, post):
    hot = {"temperature": 1.5, "top_k": 9}
    params = SamplingParams(max_tokens=4, seed=3, logprobs=2, prompt_logprobs=2, logprobs_after="temperature", **hot)
    wanted = server.generate(PROMPT, params)
    asked = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}
    output = post("/generate", input_ids=PROMPT, sampling_params=SAMPLING | hot, **asked)
    meta = output["meta_info"]
    assert output["output_ids"] == wanted.token_ids == [token for _, token, _ in meta["output_token_logprobs"]]
    assert [logprob for logprob, *_ in meta["output_token_logprobs"]] == pytest.approx(wanted.logprobs, abs=1e-5)
    assert [token for _, token, _ in meta["input_token_logprobs"]] == PROMPT
    assert [each[0] for each in meta["input_token_logprobs"]] == pytest.approx(
        [None, *wanted.prompt_logprobs], abs=1e-5
    )
    assert [[each[1] for each in best] for best in meta["output_top_logprobs"]] == list(map(list, wanted.top_logprobs))
    assert meta["finish_reason"] == {"type": "length", "length": 4} and meta["weight_version"] == "0"

    stop = wanted.token_ids[1]
    batch = post(
        "/generate", input_ids=[PROMPT, [9]], sampling_params=SAMPLING | hot | {"stop_token_ids": [stop], "n": 2}
    )
    assert [each["meta_info"]["prompt_tokens"] for each in batch] == [4, 4, 1, 1]
    assert batch[0]["meta_info"]["finish_reason"] == {"type": "stop", "matched": stop}


def test_a_null_sampling_parameter_is_absent(post):
    output = post(
        "/generate", input_ids=PROMPT, sampling_params=SAMPLING | {"structural_tag": None, "max_tokens": None}
    )
    assert len(output["output_ids"]) == 4


def test_refusals_name_sglangs_fields(http, post):
    for body, field in (
        ({}, "input_ids"),
        ({"input_ids": []}, "input_ids"),
        ({"input_ids": [10**6]}, "input_ids"),
        ({"input_ids": PROMPT, "sampling_params": {"max_new_tokens": -1}}, "sampling_params.max_new_tokens"),
        ({"input_ids": PROMPT, "sampling_params": {"beam_width": 2}}, "sampling_params.beam_width"),
        ({"input_ids": PROMPT, "routed_experts_start_len": -1}, "routed_experts_start_len"),
    ):
        assert post("/generate", 400, **body)["error"]["param"] == field
    assert "is a pickle" in post("/update_weights_from_tensor", 400, serialized_named_tensors=["AA=="])["message"]
    assert not post("/update_weights_from_distributed", 400, names=["a"], dtypes=["int8"], shapes=[[-1]])["success"]
    assert http.get("/ready").status_code == 200
    assert http.post("/pause_generation", headers={"authorization": ""}).status_code == 401
    assert http.post("/pause_generation", headers={"origin": "null"}).status_code == 403


@pytest.mark.parametrize("path", ["/server_info", "/get_server_info"])
def test_server_info_counts_all_ranks_as_tp(http, path):
    info = http.get(path).json()
    assert (info["tp_size"], info["pp_size"], info["dp_size"], info["enable_dp_attention"]) == (2, 1, 2, True)


def test_each_rank_is_profiled_until_the_stop(post, tmp_path):
    as_slime = {"output_dir": str(tmp_path), "start_step": None, "num_steps": None, "profile_by_stage": False}
    assert "num_steps" in post("/start_profile", 400, **as_slime | {"num_steps": 3})["message"]
    assert "output_dir" in post("/start_profile", 400)["message"]
    post("/start_profile", **as_slime)
    post("/generate", input_ids=PROMPT, sampling_params=SAMPLING)
    files = post("/stop_profile")["files"]
    assert len(files) == 2 and sorted(files) == sorted(str(path) for path in tmp_path.iterdir() if path.stat().st_size)
    assert "none is running" in post("/stop_profile", 400)["message"]


def test_no_body_fails_generate(http):
    rng = random.Random(0)
    valid = {"input_ids": [PROMPT, [1]], "sampling_params": SAMPLING, "return_logprob": True, "logprob_start_len": 1}
    statuses = set()
    for _ in range(60):
        body = mutated(rng, GenerateBody, valid) | {"stream": False}
        if isinstance(sampling := body.setdefault("sampling_params", {}), dict):
            sampling["max_new_tokens"] = 1
        response = http.post("/generate", content=json.dumps(body))
        assert response.status_code in (200, 400, 404, 413), (response.text, body)
        statuses.add(response.status_code)
    assert {200, 400} <= statuses


def test_an_aborted_request_returns_its_tokens_and_their_versions(server, http, post, other):
    def generated():
        return server.stats().generated_tokens - before

    before = server.stats().generated_tokens
    endless = {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": None, "ignore_eos": True}}
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(post, "/generate", rid="r", **endless)
        wait_for(generated)
        post("/pause_generation", mode="retract")
        old = generated()
        post("/update_weights_from_disk", model_path=str(other), weight_version="new")
        post("/continue_generation")
        wait_for(lambda: generated() > old)
        post("/abort_request", rid="r")
        meta = running.result()["meta_info"]
        spans = [("0", 0, old), ("new", old, meta["completion_tokens"])]
        assert meta["finish_reason"]["type"] == "abort"
        assert meta["weight_versions"] == [dict(zip(("version", "start", "end"), span, strict=True)) for span in spans]

        running = pool.submit(post, "/generate", **endless)
        wait_for(lambda: any(load["num_running_reqs"] for load in http.get("/v1/loads").json()["loads"]))
        post("/pause_generation")
        assert running.result()["meta_info"]["finish_reason"]["type"] == "abort"


@pytest.mark.parametrize("start", [0, 5])
def test_generate_gives_routed_experts_as_slime_reads_them(post, tiny, start):
    asked = {"return_routed_experts": True, "routed_experts_start_len": start}
    for output in post("/generate", input_ids=PROMPT, sampling_params=SAMPLING | {"n": 2}, **asked):
        tokens = PROMPT + output["output_ids"]
        wanted = reference_choices(tiny("v3"), tokens[:-1])[start:]
        flat = np.frombuffer(base64.b64decode(output["meta_info"]["routed_experts"]), np.int32)
        table = flat.reshape(len(tokens) - 1 - start, 3, wanted.shape[2])  # all layers; the first is dense
        assert not table[:, 0].any() and np.array_equal(np.sort(table[:, 1:]), wanted)


def test_a_group_made_by_torchs_own_helper_brings_back_released_weights(server, http, post, fresh, tiny):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    name, timeout, c10d = "trainer-pp_0", timedelta(seconds=60), dist.distributed_c10d
    post("/release_memory_occupation")
    post("/resume_memory_occupation", tags=["weights"])
    with ThreadPoolExecutor(1) as pool:
        where = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": 3}
        joining = pool.submit(post, "/init_weights_update_group", group_name=name, backend="gloo", **where)
        store, *_ = next(dist.rendezvous(f"tcp://127.0.0.1:{port}", 0, 3, timeout=timeout))
        group, _ = c10d._new_process_group_helper(
            3, 0, [], dist.Backend("gloo"), dist.PrefixStore(name, store), group_name=name, timeout=timeout
        )
        joining.result()
        post("/post_process_weights", restore_weights_before_load=True, post_process_quantization=False)
        tensors = list(stacked(tiny("v3")).items())
        for bucket in map(dict, (tensors[:20], tensors[20:])):
            described = {
                "names": list(bucket),
                "dtypes": [str(tensor.dtype).removeprefix("torch.") for tensor in bucket.values()],
                "shapes": [tensor.shape for tensor in bucket.values()],
            }
            call = pool.submit(
                post, "/update_weights_from_distributed", group_name=name, weight_version="5", **described
            )
            for tensor in bucket.values():
                group.broadcast(tensor, 0).wait()
            call.result()
    assert post("/post_process_weights", restore_weights_before_load=False, post_process_quantization=True)["success"]
    assert http.get("/ready").status_code == 503
    post("/resume_memory_occupation", tags=["kv_cache", "cuda_graph"])
    post("/destroy_weights_update_group", group_name=name)
    assert http.get("/get_weight_version").json()["weight_version"] == "5"
    assert scores(server) == fresh


@pytest.mark.full
def test_an_engines_port_has_no_control_route_without_the_flag(tiny):
    with start_engine(tiny("v3"), http_port=0) as engine:
        for path in "/generate", "/release_memory_occupation", "/abort_request":
            assert httpx.post(engine.http_url + path, json={}).status_code == 404
