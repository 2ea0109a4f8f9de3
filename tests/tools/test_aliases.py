"""Command lines as they are typed for SGLang and vLLM."""

import pytest

from latentserve import EngineError
from latentserve.launch.cli.arguments import parse
from latentserve.launch.cli.flags import engine_options


def understood(line):
    args = parse(line.split())
    return args.model, engine_options(args)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--tp-size 4 --model-path m --dp-size=2 --ep-size 4", "m --tp 4 --dp 2 --ep 4"),
        ("--model-path=m --tp 16 --dp 8 --enable-dp-attention", "m --tp 2 --dp 8"),
        ("m --tensor-parallel-size 4 --data-parallel-size 2 --enable-expert-parallel", "m --tp 4 --dp 2 --ep 8"),
        ("m --tp 8 --dp 2 --enable-expert-parallel --enable-dp-attention", "m --tp 4 --dp 2 --ep 8"),
        ("m --context-length 9 --max-running-requests 3", "m --max-model-len 9 --max-running 3"),
        ("m --max-num-seqs 3 --max-num-batched-tokens 64", "m --max-running 3 --max-step-tokens 64"),
        ("m --chunked-prefill-size 64 --gpu-memory-utilization .5", "m --max-step-tokens 64 --memory-fraction .5"),
        ("m --kv-cache-dtype fp8", "m --kv-dtype fp8"),
        ("m --host localhost --port=30000", "m --http-host localhost --http-port 30000"),
    ],
)
def test_they_mean_our_flags(theirs, ours, caplog):
    assert understood(f"serve {theirs}") == understood(f"serve {ours}") and not caplog.text


@pytest.mark.parametrize("flag", ["--kv-cache-dtype fp8_e5m2", "--kv-cache-dtype=fp8_e4m3"])
def test_both_fp8_caches_are_ours_with_a_notice(flag, caplog):
    assert understood(f"serve m {flag}") == ("m", {"kv_dtype": "fp8"})
    assert f"{flag[-8:]} means --kv-dtype fp8" in caplog.text


def test_dp_attention_needs_whole_replicas():
    with pytest.raises(EngineError, match="--dp 3 must divide"):
        understood("serve m --tp 8 --dp 3 --enable-dp-attention")


def test_prompts_stay_as_they_are():
    args = parse(["generate", "--model-path", "m", "a=b", "--", "--tp-size"])
    assert (args.model, args.prompts) == ("m", ["a=b", "--tp-size"])


@pytest.mark.parametrize(
    ("line", "meaning"),
    [
        ("serve m --max-model 9 --max-run 3 --ch f", {"max_model_len": 9, "max_running": 3, "chat_template": "f"}),
        ("serve --mo gather m --log-l INFO", {"model": "m", "moe_dispatch": "gather", "log_level": "info"}),
        ("plan m --gpu-mem 80", {"gpu_memory": 80}),
        ("verify m --l 2", {"layers": 2}),
        ("generate a --model-path m b --seed 1 -1+2", {"model": "m", "prompts": ["a", "b", "-1+2"]}),
        ("generate --seed 1 -- m -x", {"model": "m", "prompts": ["-x"]}),
        ("bench --rate 2 --endpoint=ipc://a", {"command": "bench --endpoint", "endpoint": "ipc://a", "rate": 2}),
        ("bench --runs 2 host", {"command": "bench", "model": "host"}),
        ("bench host --model-path m", {"command": "bench host", "model": "m"}),
    ],
)
def test_abbreviations_and_positionals_keep_their_meaning(line, meaning):
    assert {name: getattr(parse(line.split()), name) for name in meaning} == meaning


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("serve --tp 2", "required: MODEL"),
        ("bench --endpoint", "required: ADDRESS"),
        ("serve a --model-path b", "unrecognized arguments: a"),
        ("serve m --tensor-par 2", "unrecognized arguments: --tensor-par"),
        ("serv m", "invalid choice: 'serv'"),
        ("", "required: COMMAND"),
    ],
)
def test_wrong_usage(line, complaint, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(line.split())
    assert complaint in capsys.readouterr().err
