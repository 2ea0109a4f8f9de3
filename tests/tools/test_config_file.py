"""`--config FILE`."""

import json

import pytest

from latentserve.launch.cli.arguments import parse
from latentserve.launch.cli.flags import engine_options, sampling_params
from tests.serving.harness import PROMPT

from .harness import latentserve

FILE = """\
# For the night shift
model: org/mödel
tensor_parallel_size: 4
max-model-len: 32k
served-model-name: [1.10, no]
revision: 0123e4
enforce-eager: yes
enable-prefix-caching: false
trust-remote-code: False
enable-lora: false
api-key:
hf-overrides: {rms_norm_eps: 1e-5, rope_scaling: {factor: 4}}
speculative-config:
  method: mtp
  num_speculative_tokens: 2
"""
OPTIONS = {
    "tp": 4,
    "max_model_len": 32000,
    "served_model_name": ["1.10", "no"],
    "revision": "0123e4",
    "no_cuda_graphs": True,
    "no_prefix_cache": True,
    "trust_remote_code": False,
    "hf_overrides": {"rms_norm_eps": 1e-5, "rope_scaling": {"factor": 4}},
    "draft_tokens": 2,
}


@pytest.fixture
def read(tmp_path):
    def read(content, *words, command="serve"):
        (tmp_path / "a.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return parse([command, *words, "--config", str(tmp_path / "a.yaml")])

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_mean_what_they_would_after_a_flag(read, encoding):
    args = read(FILE.replace("\n", "\r\n").encode(encoding))
    assert (args.model, engine_options(args)) == ("org/mödel", OPTIONS)


def test_the_command_line_wins(read):
    args = read(FILE, "other", "--tp", "2", "--no-enforce-eager", "--served-model-name", "a")
    changed = {"tp": 2, "no_cuda_graphs": False, "served_model_name": "a"}
    assert (args.model, engine_options(args)) == ("other", OPTIONS | changed)


def test_json_and_a_commands_own_flags(read):
    args = read(json.dumps({"stop": ["-a", "🎨"], "top_p": 0.5}, indent="\t"), "m", "hello", command="generate")
    assert (args.prompts, sampling_params(args).stop, sampling_params(args).top_p) == (["hello"], ["-a", "🎨"], 0.5)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("model: m\ntp: two", "a.yaml, line 2: argument --tp: invalid int value: 'two'"),
        ("tp: 2\n\ntensor-parallel-size: 4", "line 3: line 1 sets --tp already"),
        ("max-model-lem: 5", "line 1: unrecognized arguments: --max-model-lem | --max-model-lem: did you mean"),
        ("enable-lora: true", "merge one into the weights"),
        ("insecure: maybe", "'maybe' is not true or false"),
        ("tp: [1, 2]", "this takes one value"),
        ("api-key: a\n  b", "runs on to line 2"),
        ('api-key: "\\ud83c"', "half a surrogate pair"),
        ("config: a.yaml", "cannot name another"),
        ("tp=2", "must hold lines like"),
        ("tp: 2\n  dp: 2", "line 2"),
        ("model: mödel".encode("cp1252"), "UTF-8"),
        ("served-model-name: [a, b]", "required: MODEL"),
    ],
)
def test_a_mistake_is_named_with_its_line(read, content, reason, capsys):
    with pytest.raises(SystemExit, match="2"):
        read(content)
    assert reason in capsys.readouterr().err


@pytest.mark.full
def test_a_command_runs_from_a_file(tmp_path):
    (tmp_path / "a.yaml").write_text("model: demo\ndevice: cpu\nmax_tokens: 2\n")
    assert latentserve("generate", "--config", tmp_path / "a.yaml", stdin=PROMPT).stdout == "one thousand\n"
