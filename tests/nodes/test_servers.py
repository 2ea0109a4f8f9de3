"""`serve` on several nodes, with and without torchrun. The nodes are processes on loopback."""

import json
import os
import shlex
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from latentserve import Client, EngineError
from tests.distributed.scenarios import check
from tests.injection import injected
from tests.serving.harness import (
    COMMAND,
    DEADLINE,
    ENDLESS,
    GREEDY,
    PROMPT,
    free_endpoint,
    pid_of,
    replace,
    run,
    wait_for,
)
from tests.tiny import write_tiny

from .harness import OTHER_SECRET, SECRET, c10d, free_address, node, static
from .jobs import assert_spells

SERVE = ["-m", "latentserve", "serve"]


@pytest.fixture
def endpoint():
    return free_endpoint()


@pytest.fixture
def pair(start, endpoint):
    """Starts two warm nodes."""

    def pair(*flags):
        address = free_address()
        nodes = [start(node(index, address, "--dp", 2, "--endpoint", endpoint, *flags), SECRET) for index in range(2)]
        for each in nodes:
            each.says("ready")
        return nodes

    return pair


@pytest.mark.full
def test_each_node_logs_in_its_own_way(start, endpoint):
    address = free_address()
    own = [["--log-level", "warning"], ["--log-level", "debug", "--log-format", "json"]]
    head, follower = (start(node(n, address, "--dp", 2, "--endpoint", endpoint, *own[n]), SECRET) for n in range(2))
    follower.says("is ready")
    entries = [json.loads(line) for line in follower.output.splitlines() if not line.startswith("[Gloo]")]  # stdout
    assert {(entry["role"], entry["rank"]) for entry in entries} == {("launcher", 1), ("worker", 1)}
    assert any("load weights" in entry["message"] for entry in entries) and "INFO" not in head.output


def test_two_nodes_serve_those_with_the_secret_until_a_worker_dies(pair, endpoint):
    nodes = pair()
    for secret in (OTHER_SECRET, ""):
        with Client(endpoint, secret=secret) as stranger, pytest.raises(EngineError, match="LATENTSERVE_SECRET"):
            stranger.generate(PROMPT, GREEDY)
    with Client(endpoint, secret=SECRET) as client:
        assert_spells(client)
        assert all(replica.generated_tokens for replica in client.stats().replicas)
        pid, stream = pid_of(client, rank=1), client.stream(PROMPT, ENDLESS)
        next(stream)
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(EngineError, match=r"node 1: worker 1 .* was killed by SIGKILL"):
            list(stream)
    for each in nodes:
        each.ends(1, f"node 1: worker 1 (pid {pid}) was killed by SIGKILL")


@pytest.mark.full
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("victim", [0, 1])
def test_a_dead_or_silent_launcher_ends_the_other(pair, victim, number):
    nodes = pair()
    nodes[victim].process.send_signal(number)
    nodes[1 - victim].ends(1, f"node {1 - victim} lost node {victim}")
    nodes[victim].process.send_signal(signal.SIGCONT)
    nodes[victim].ends(-number if number == signal.SIGKILL else 1)


@pytest.mark.full
def test_a_stopped_worker_on_another_node_is_named(pair, endpoint):
    nodes = pair("--step-timeout", 3)
    with Client(endpoint, secret=SECRET) as client:
        os.kill(pid := pid_of(client, rank=1), signal.SIGSTOP)
        with pytest.raises(EngineError, match="stopped by a signal"):
            client.generate(PROMPT, ENDLESS)
    for each in nodes:
        each.ends(1, f"worker 1 (pid {pid}) is stopped by a signal")


def divide_by_zero_on_rank_1():
    from latentserve.runtime.worker.worker import Worker

    run = Worker.run
    if os.environ["RANK"] == "1":
        Worker.run = lambda self, plan: 1 / 0 if plan.header.step else run(self, plan)


@pytest.mark.full
def test_a_traceback_on_another_node_comes_before_the_errors_that_it_causes(pair, endpoint):
    with injected(divide_by_zero_on_rank_1):
        nodes = pair()
    with Client(endpoint, secret=SECRET) as client, pytest.raises(EngineError, match="ZeroDivisionError"):
        client.generate(PROMPT, GREEDY)
    for each in nodes:
        each.ends(1, "node 1 failed:\nworker 1", "ZeroDivisionError")


@pytest.mark.full
def test_sigterm_to_any_node_drains_the_engine(pair, endpoint):
    nodes = pair("--drain-timeout", DEADLINE)
    with Client(endpoint, secret=SECRET) as client:
        stream = client.stream(PROMPT, replace(ENDLESS, max_tokens=300))
        first = next(stream)
        nodes[1].process.terminate()
        assert sum(len(delta.token_ids) for delta in (first, *stream)) == 300
    nodes[0].ends(1, "node 1 got SIGTERM")
    nodes[1].ends(128 + signal.SIGTERM)


@pytest.mark.full
@pytest.mark.parametrize(("index", "message"), [(0, "node 1 did not come"), (1, "node 0 did not answer")])
def test_a_node_that_never_comes(start, index, message):
    start(node(index, free_address(), "--tp", 2, "--start-timeout", 1)).ends(1, message)


@pytest.mark.full
def test_a_peer_with_another_secret_is_turned_away_and_does_no_harm(start, endpoint):
    address, flags = free_address(), ["--tp", 2, "--endpoint", endpoint]
    head = start(node(0, address, *flags), SECRET)
    for secret in (OTHER_SECRET, ""):
        start(node(1, address, *flags), secret).ends(1, "refused the handshake: LATENTSERVE_SECRET")
    head.says("A peer failed the handshake")
    start(node(1, address, *flags), SECRET)
    with Client(endpoint, secret=SECRET) as client:
        client.wait_ready(DEADLINE)
        assert_spells(client)


@pytest.mark.full
@pytest.mark.parametrize(
    ("flags", "others", "message"),
    [
        (["--dp", 2], {}, "node 1 has tp 1, and node 0 has 2"),
        (["--tp", 2], {"model": "./nowhere"}, "nowhere is not a folder"),
        (["--tp", 3], {"nodes": 3}, "node 1 counts 3 nodes, and node 0 counts 2"),
    ],
)
def test_nodes_that_disagree_both_say_so(start, endpoint, flags, others, message):
    address = free_address()
    for each in start(node(0, address, "--tp", 2, "--endpoint", endpoint)), start(node(1, address, *flags, **others)):
        each.ends(1, message)


@pytest.mark.full
def test_two_nodes_of_two_workers_match_the_reference_and_take_new_weights(start, endpoint, tiny, tmp_path):
    address, new = free_address(), write_tiny("v3", tmp_path / "new", seed=1)
    start(node(1, address, "--tp", 2, "--dp", 2, model=tiny("v3")))
    start(node(0, address, "--tp", 2, "--dp", 2, "--endpoint", endpoint, "--allow-admin", model=tiny("v3")))
    with Client(endpoint) as client:
        client.wait_ready(DEADLINE)
        check(client, tiny("v3"))
        client.update_weights(new)
        check(client, new)


@pytest.mark.full
def test_torchrun_on_one_node_matches_the_reference_and_drains(start, endpoint, tiny):
    server = start([*static(2), *SERVE, tiny("v3"), "--tp", 2, "--device", "cpu", "--endpoint", endpoint])
    server.says("ready at")
    with Client(endpoint) as client, ThreadPoolExecutor(1) as pool:
        running = pool.submit(check, client, tiny("v3"), 2, 100)
        wait_for(lambda: client.stats().running == 2)
        server.process.terminate()
        running.result()
    server.ends(1, "draining")


@pytest.mark.full
@pytest.mark.parametrize("rendezvous", ["static", "c10d"])
def test_two_torchruns_as_two_nodes(start, endpoint, rendezvous):
    address, serve = free_address(), [*SERVE, "demo", "--dp", 2, "--device", "cpu", "--endpoint", endpoint]
    torchruns = [static(1, 2, index, address) if rendezvous == "static" else c10d(1, 2, address) for index in range(2)]
    nodes = [start([*torchrun, *serve], SECRET) for torchrun in torchruns]
    with Client(endpoint, secret=SECRET) as client:
        client.wait_ready(2 * DEADLINE)
        assert_spells(client)
        assert all(each.family() for each in nodes)
        os.kill(pid := pid_of(client, rank=1), signal.SIGKILL)
    for each in nodes:
        each.ends(1, f"worker 1 (pid {pid}) was killed by SIGKILL")


@pytest.mark.full
def test_the_command_that_plan_prints_runs(start, endpoint):
    command = json.loads(run(*COMMAND, "plan", "demo", "--gpus", 2, "--gpus-per-node", 1, "--json").stdout)["command"]
    command = command.replace("latentserve", shlex.join(COMMAND), 1).replace("29500", free_address().split(":")[1])
    for index in "01":
        line = f"exec {command} --device cpu --endpoint {endpoint}"
        start(["sh", "-c", line], SECRET, NODE_RANK=index, HEAD="localhost")
    with Client(endpoint, secret=SECRET) as client:
        client.wait_ready(DEADLINE)
        assert_spells(client)


@pytest.mark.full
def test_http_reaches_an_engine_that_has_a_secret(start, endpoint):
    import httpx

    address = free_address()
    flags = ["--device", "cpu", "--endpoint", endpoint, "--http-port", address.split(":")[1]]
    start([*COMMAND, "serve", "demo", *flags], SECRET).says("ready at")
    body = {"model": "demo", "prompt": "12", "temperature": 0}
    answer = httpx.post(f"http://{address}/v1/completions", json=body, timeout=DEADLINE, trust_env=False)
    assert answer.json()["choices"][0]["text"] == "twelve"
    start([*COMMAND, "status", endpoint], SECRET).ends(0, "demo")
