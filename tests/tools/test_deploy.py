"""What is in deploy/ agrees with the command line and the metrics. No cluster is involved."""

import json
import os
import re
import sys
from pathlib import Path

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from latentserve.launch.cli.arguments import parse
from latentserve.launch.cli.flags import engine_options
from latentserve.launch.nodes.member import member_of_nodes
from latentserve.launch.options import checked_options
from tests.serving.harness import PROMPT, run, start_engine, wait_for

DEPLOY = Path(__file__).parents[2] / "deploy"
ENTRYPOINT = json.loads(re.search(r"^ENTRYPOINT (.*)", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)[1])


def started_by(words):
    """The options, and the ranks of this node's workers."""
    assert words[0] == "latentserve"
    args = parse(words[1:])
    options = checked_options(engine_options(args))
    assert (options.http_host, options.http_port) == ("0.0.0.0", 8000)
    if args.nnodes == 1:
        return options, range(options.tp * options.dp)
    return options, member_of_nodes(args.nnodes, args.node_rank, args.dist_init_addr, options).ranks


@pytest.mark.parametrize("file", ["one-node.yaml", "two-nodes.yaml"])
def test_a_manifests_pods_have_a_gpu_for_each_worker_and_time_to_drain(file):
    workload = next(yaml.safe_load_all((DEPLOY / file).read_text()))["spec"]
    pod = workload["template"]["spec"]
    [container] = pod["containers"]
    gpus = container["resources"]["limits"]["nvidia.com/gpu"]
    for node in range(workload["replicas"]):
        options, ranks = started_by(
            [*ENTRYPOINT, *(arg.replace("$(NODE_RANK)", str(node)) for arg in container["args"])]
        )
        assert ranks == range(node * gpus, (node + 1) * gpus)
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pause + options.drain_timeout < pod["terminationGracePeriodSeconds"]


def test_the_slurm_script_gives_each_node_its_command(tmp_path):
    stand_ins = {
        "scontrol": "echo gpu1; echo gpu2",
        "openssl": "echo random",
        "srun": 'while [[ $1 == --* ]]; do shift; done; for n in 0 1; do SLURM_NODEID=$n "$@"; done',
        "latentserve": 'echo "$LATENTSERVE_SECRET latentserve $*"',
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_NODELIST": "gpu[1-2]", "SLURM_JOB_NUM_NODES": "2", "SLURM_CPUS_ON_NODE": "64"}
    result = run(
        "bash", DEPLOY / "serve.sbatch", "m", "--dp", 16, env=job | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    )
    commands = [line.split() for line in result.stdout.splitlines()[1:]]
    assert [started_by(words[1:])[1] for words in commands] == [range(8), range(8, 16)], result.stderr
    assert all(words[0] == "random" and "gpu1:29500" in words for words in commands)


def test_the_probes_and_the_dashboard_on_a_real_server():
    with start_engine(http_port=0, api_key="key") as engine, httpx.Client(base_url=engine.http_url) as http:
        one, two = (
            next(yaml.safe_load_all((DEPLOY / name).read_text())) for name in ("one-node.yaml", "two-nodes.yaml")
        )
        by_http, by_shell = (each["spec"]["template"]["spec"]["containers"][0]["readinessProbe"] for each in (one, two))
        command = [word.replace("http://127.0.0.1:8000", engine.http_url) for word in by_shell["exec"]["command"]]

        def probes(node):
            env = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "NODE_RANK": str(node)}
            return http.get(by_http["httpGet"]["path"]).status_code, run(*command, env=env).returncode

        wait_for(lambda: probes(node=0) == (200, 0))
        http.post(
            "/v1/completions", json={"prompt": PROMPT}, headers={"Authorization": "Bearer key"}
        ).raise_for_status()
        scrape = wait_for(lambda: "expert_imbalance" in (text := http.get("/metrics").text) and text)
        engine.pause()
        assert (probes(node=0), probes(node=1)) == ((503, 1), (503, 0))

    samples = [sample for family in text_string_to_metric_families(scrape) for sample in family.samples]
    labels = {sample.name: {"instance", *sample.labels} for sample in samples}
    panels = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
    for target in (target for panel in panels for target in panel["targets"]):
        used = re.findall(r"by \((\w+)\)", target["expr"]) + re.findall(r"{{(\w+)}}", target["legendFormat"])
        names = re.findall(r"latentserve_\w+", target["expr"])
        assert names and all(labels[name] >= set(used) for name in names), target
