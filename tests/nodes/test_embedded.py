"""`Engine.from_torchrun` in real torchrun jobs. The checks are in jobs.py, and run on every rank."""

import re
import shutil

import pytest

from latentserve import Engine, EngineError
from latentserve.demo import CHECKPOINT, in_words
from tests.tiny import write_tiny

from . import jobs
from .harness import ROOT, SECRET, free_address, job, static


def run(start, ranks, function, **arguments):
    program = start([*static(ranks), *job(function, **arguments)])
    program.ends(0, *(f"rank {n} is through" for n in range(ranks)))
    return program.output


def test_ranks_agree_and_the_callers_state_is_kept(start):
    output = run(start, 2, jobs.one_engine_in_the_callers_group)
    assert sorted(re.findall(r"(\w+) worker (\d) +load weights +\S+ s", output)) == [("DEBUG", "1"), ("INFO", "0")]
    assert sorted(re.findall(r"INFO worker (\d) +from a thread", output)) == ["0", "1"]


def test_it_needs_torchrun():
    with pytest.raises(EngineError, match="start this script with torchrun"):
        Engine.from_torchrun("demo")


@pytest.mark.full
def test_new_weights_and_the_other_controls(start, tiny, tmp_path):
    run(start, 2, jobs.controls, old=tiny("v3"), new=write_tiny("v3", tmp_path / "new", seed=1))


@pytest.mark.full
def test_generating_needs_no_admin_rights(start, tmp_path):
    run(start, 2, jobs.with_a_public_endpoint, endpoint=f"ipc://{tmp_path}/socket")


@pytest.mark.full
def test_a_world_of_four_holds_two_engines(start):
    run(start, 4, jobs.two_engines_in_a_world_of_four)


@pytest.mark.full
def test_a_launcher_inside_a_rank_is_on_its_own(start, tmp_path):
    run(start, 2, jobs.launchers_inside_a_rank, folder=tmp_path)


@pytest.mark.full
def test_a_failure_on_one_rank_reaches_all(start, tmp_path):
    weights = shutil.copytree(CHECKPOINT, tmp_path / "broken") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    run(start, 2, jobs.failures, broken=weights.parent)


@pytest.mark.full
def test_two_nodes(start):
    address = free_address()
    nodes = [start([*static(1, 2, index, address), *job(jobs.on_two_nodes)], SECRET) for index in range(2)]
    for index, each in enumerate(nodes):
        each.ends(0, f"rank {index} is through")


@pytest.mark.full
def test_the_batch_example(start):
    start([*static(2), ROOT / "examples/torchrun_batch.py"]).ends(0, *(f"{n}: {in_words(n)}\n" for n in (990, 1009)))


@pytest.mark.full
def test_the_rl_example_learns(start):
    program = start([*static(2), ROOT / "examples/rl_loop.py"])
    program.ends(0)
    rewards = [float(found) for found in re.findall(r"mean reward ([\d.]+)", program.output)]
    print(rewards)
    assert len(rewards) == 13 and rewards[-1] > rewards[0] + 0.25
    gaps = [float(found) for found in re.findall(r"logprobs differ by (\S+)", program.output)]
    assert len(gaps) == 13 and max(gaps) < 1e-3
