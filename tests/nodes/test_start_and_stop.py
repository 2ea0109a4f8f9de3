"""What a launcher makes of its machine, and how it ends."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from latentserve import Client, EngineError
from latentserve.demo import CHECKPOINT
from latentserve.launch import machine
from tests.injection import injected
from tests.serving.harness import COMMAND, DEADLINE, ENDLESS, PROMPT, free_endpoint, pid_of, run, start_engine, wait_for
from tests.tiny import write_tiny

from .harness import ROOT, free_address, node

full = pytest.mark.full


def seeing_a_gpu(*arguments, also=""):
    """The launcher alone is deceived, so it decides as for a GPU and its workers then fail."""
    code = f"import torch; torch.cuda.device_count = lambda: 1\n{also}\nimport latentserve.__main__"
    return [sys.executable, "-c", code, *arguments]


def kill_worker_during_a_drain(endpoint, signalled, rank):
    with Client(endpoint) as client:
        client.wait_ready(timeout=DEADLINE)
        pid = pid_of(client, rank=rank)
        stream = client.stream(PROMPT, ENDLESS)
        next(stream)
        os.kill(pid, signal.SIGSTOP)  # so that the request stays open
        signalled.process.terminate()
        wait_for(lambda: client.stats().draining)
        os.kill(pid, signal.SIGKILL)
        signalled.ends(1, f"worker {rank} (pid {pid}) was killed by SIGKILL")
    assert "stopped by SIGTERM" not in signalled.output


def test_a_worker_that_dies_during_a_drain_is_the_cause(start):
    endpoint = free_endpoint()
    server = start([*COMMAND, "serve", "demo", "--device", "cpu", "--endpoint", endpoint, "--drain-timeout", 1000])
    server.says("ready at")
    assert "there is no HTTP" in server.output
    kill_worker_during_a_drain(endpoint, server, rank=0)


@full
@pytest.mark.parametrize(("signalled", "rank"), [(0, 1), (1, 0)])
def test_so_is_another_nodes(start, signalled, rank):
    endpoint, address = free_endpoint(), free_address()
    nodes = [start(node(n, address, "--dp", 2, "--endpoint", endpoint, "--drain-timeout", 1000)) for n in range(2)]
    for each in nodes:
        each.says("ready")
    kill_worker_during_a_drain(endpoint, nodes[signalled], rank)
    nodes[1 - signalled].ends(1, "was killed by SIGKILL")


@pytest.mark.parametrize(
    ("family", "flags", "dtype", "warns"),
    [
        ("demo", [], "bfloat16", False),
        pytest.param("demo", ["--dtype", "half"], "float16", True, marks=full),
        pytest.param("llama", [], "float16", False, marks=full),
    ],
)
def test_mla_is_not_run_in_float16_unasked(start, tmp_path, family, flags, dtype, warns):
    folder = tmp_path / "model"
    shutil.copytree(CHECKPOINT, folder) if family == "demo" else write_tiny(family, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"torch_dtype": "float16", "dtype": "float16"}))
    (tmp_path / "Python.h").touch()
    launcher = start(seeing_a_gpu("generate", folder, PROMPT, *flags), CC=sys.executable, CPATH=str(tmp_path))
    launcher.says(f", {dtype} on cuda")
    assert ("can overflow" in launcher.output) == warns


@pytest.mark.parametrize("lack", ["compiler", pytest.param("headers", marks=full)])
def test_what_triton_needs_is_asked_for_before_the_model_is_looked_for(start, tmp_path, lack):
    variables = {"TRITON_CACHE_DIR": str(tmp_path), "PATH": str(tmp_path), "CPATH": "", "C_INCLUDE_PATH": ""}
    variables["CC"] = "" if lack == "compiler" else sys.executable
    without_headers = f"import sysconfig; sysconfig.get_path = lambda *_, **__: {str(tmp_path)!r}"
    command = seeing_a_gpu("serve", tmp_path / "absent", also=without_headers if lack == "headers" else "")
    start(command, **variables).ends(1, "Triton needs a C compiler" if lack == "compiler" else "has no Python.h")


def report_interfaces(file):
    Path(file).write_text(json.dumps([os.environ.get(f"{name}_SOCKET_IFNAME") for name in ("GLOO", "NCCL")]))
    os._exit(1)


@pytest.mark.parametrize(
    ("conf", "nccl"), [("NCCL_SOCKET_IFNAME=ib\n", None), pytest.param("#NCCL_SOCKET_IFNAME=ib\n", "=lo", marks=full)]
)
def test_a_worker_gets_an_exact_interface_unless_nccls_file_names_one(tmp_path, monkeypatch, conf, nccl):
    (tmp_path / "nccl.conf").write_text(f"NCCL_DEBUG=WARN\n{conf}")
    monkeypatch.setattr(machine, "SYSTEM_NCCL_CONF", tmp_path / "nccl.conf")
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "absent"))
    for name in ("GLOO", "NCCL"):
        monkeypatch.delenv(f"{name}_SOCKET_IFNAME", raising=False)
    with injected(report_interfaces, file=tmp_path / "seen"), pytest.raises(EngineError, match="exited"):
        start_engine()
    assert json.loads((tmp_path / "seen").read_text()) == ["lo", nccl]


def test_the_users_own_nccl_files_count_too(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "SYSTEM_NCCL_CONF", tmp_path / "absent")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("NCCL_CONF_FILE", raising=False)
    assert machine.interface_variables("eth1") == {"GLOO_SOCKET_IFNAME": "eth1", "NCCL_SOCKET_IFNAME": "=eth1"}
    (tmp_path / ".nccl.conf").write_text("NCCL_SOCKET_IFNAME==ib0\n")
    assert machine.interface_variables("eth1") == {"GLOO_SOCKET_IFNAME": "eth1"}
    monkeypatch.setenv("NCCL_CONF_FILE", str((tmp_path / ".nccl.conf").rename(tmp_path / "named")))
    assert machine.interface_variables("eth1") == {"GLOO_SOCKET_IFNAME": "eth1"}


COMPILE_A_KERNEL = """
import torch
from latentserve.kernels import backend
from tests.kernels.compile_for import stand_in_for

launch = backend.launch
stand_in_for("sm_80")
backend.launch = launch
from latentserve.kernels import norm

backend._compile_only.set(compiled := [])
norm.add_norm_triton(torch.ones(2, 64), None, norm.Norm(torch.ones(64), 1e-6))
print([kernel.metadata.enable_fp_fusion for kernel in compiled])
"""


@full
def test_kernels_compile_with_fp_fusion_and_without_tritons_warning_about_it():
    env = {name: value for name, value in os.environ.items() if not name.startswith("TRITON_")}
    result = run(sys.executable, "-c", COMPILE_A_KERNEL, env=env, cwd=ROOT)
    assert result.stdout == "[True]\n" and "fusion" not in result.stderr.lower(), result.stderr
