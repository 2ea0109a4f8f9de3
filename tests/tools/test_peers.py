"""vLLM's and SGLang's flags beyond plain renamings, and the flags of 0.1.0 beside them."""

import shlex

import httpx
import pytest

from latentserve import EngineError
from latentserve.launch.cli.arguments import parse
from latentserve.launch.cli.commands import all_commands
from latentserve.launch.cli.flags import engine_options
from latentserve.launch.cli.peers import add_peer_flags
from latentserve.launch.cli.serve import with_http_port
from latentserve.launch.options import checked_options
from tests.nodes.harness import Program
from tests.serving.harness import ANSWER, COMMAND, DEADLINE, PROMPT, free_endpoint


def understood(line):
    args = parse(["serve", *shlex.split(line)])
    nodes = args.nnodes, args.node_rank, args.dist_init_addr
    return args.model, nodes, checked_options(with_http_port(engine_options(args)))


DP16 = "m -dp 16 --data-parallel-size-local 8 --data-parallel-address head"
TOTALS = "--max-running-requests 256 --chunked-prefill-size 16384"


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--model m -tp 4 -dp=2 -ep", "m --tp 4 --dp 2 --ep 8"),
        ("--model_path=m --tensor_parallel_size 2 --kv_tokens 1.5k", "m --tp 2 --kv-tokens 1500"),
        ("m --max_model_len 32k --max-num-batched-tokens 8K", "m --max-model-len 32000 --max-step-tokens 8192"),
        ("m --max-model-len -1 --dtype half --load-format safetensors", "m --dtype float16"),
        ("m --enforce-eager --no-enable-prefix-caching", "m --no-cuda-graphs --no-prefix-cache"),
        ("m --cuda-graph-backend-decode disabled", "m --no-cuda-graphs"),
        ("m -tp 2 --disable-custom-all-reduce", "m --tp 2 --collectives nccl"),
        ("m --cuda-graph-backend-decode full", "m"),
        ("m --enforce-eager --no-enforce-eager -dp 2 --no-enable-expert-parallel", "m --dp 2 --ep 1"),
        ("""m --speculative-config '{"method": "deepseek_mtp", "num_speculative_tokens": 2}'""", "m --draft-tokens 2"),
        ("m --speculative-config.method mtp -sc.num_speculative_tokens=3", "m --draft-tokens 3"),
        ("m --speculative-algorithm eagle", "m --draft-tokens 3"),
        ("m --speculative-algo NEXTN --speculative-num-steps 1 --speculative-num-draft-tokens 2", "m --draft-tokens 1"),
        ("m --hf-overrides.a.b_c 2 --hf_overrides.a.d x", """m --hf-overrides '{"a": {"b_c": 2, "d": "x"}}'"""),
        (f"m --tp 8 --dp 4 --enable-dp-attention {TOTALS}", "m --tp 2 --dp 4 --max-running 64 --max-step-tokens 4096"),
        (f"m --tp 8 --attn-dp-size 8 {TOTALS}", "m --dp 8 --max-running 32 --max-step-tokens 2048"),
        (f"m --dp 4 {TOTALS}", "m --dp 4 --max-running 256 --max-step-tokens 16384"),
        ("m --tp 4 --dp 4 --enable-dp-attention --max-running 8", "m --dp 4 --max-running 8"),
        ("m --moe-a2a-backend deepep --moe-dense-tp-size 1", "m --moe-dispatch all-to-all --dense-tp 1"),
        (DP16, "m --dp 16 --nnodes 2 --node-rank 0 --dist-init-addr head:29550"),
        (f"{DP16} --headless -dpr 8 -dpp 7", "m --dp 16 --nnodes 2 --node-rank 1 --dist-init-addr head:7"),
        ("m -n 2 -r 1 --master-addr head --headless", "m --nnodes 2 --node-rank 1 --dist-init-addr head:29501"),
        ("m --host 0.0.0.0", "m --http-host 0.0.0.0 --http-port 8000"),
        ("--served-model-name a b m", "m --served-model-name a b --http-port 8000"),
        ("--ignore-fields a b m --ignore-fields c", "m --ignore-fields a b c"),
    ],
)
def test_translated(theirs, ours):
    assert understood(theirs) == understood(ours)


@pytest.mark.parametrize(
    ("flags", "notice"),
    [
        ("--enable-auto-tool-choice --tool-call-parser kimi_k2", "--enable-auto-tool-choice, --tool-call-parser: the"),
        ("--enable-prefix-caching", "--enable-prefix-caching is not needed"),
        ("-O3 -cc.mode=3 --cuda-graph-bs 1 2 4", "--optimization-level, --compilation-config, --cuda-graph-bs"),
        ("--enable-aiter-allreduce-fusion --enable-amd-monokernel", "one set of kernels"),
        ("-pp 1 --tokenizer-mode auto", "that is the default"),
        ("-q awq_marlin", "the checkpoint decides"),
        ("--kv-cache-dtype bf16", "means --kv-dtype auto"),
    ],
)
def test_accepted_with_a_notice(flags, notice, caplog):
    assert understood(f"m {flags}") == understood("m") and notice in caplog.text


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("-pp 2", "use --tp or --dp"),
        ("--decode_context_parallel_size 8", "--dp also avoids"),
        ("--enable-lora --ssl-keyfile k", "merge one into the weights | --ssl-keyfile: use a reverse proxy"),
        ("--distributed-executor-backend ray", "--nnodes and --node-rank"),
        ("--speculative-draft-model-path other", "use --draft-tokens"),
        ("--speculative-eagle-topk 4", "in a chain"),
        ("""-sc '{"method": "ngram"}'""", "the method ngram is not supported"),
        ("""-sc '{"model": "other", "num_speculative_tokens": 1}'""", "model is not supported"),
        ("--speculative-algorithm EAGLE3", "use --draft-tokens"),
        ("--speculative-num-steps 2", "needs --speculative-algorithm"),
        ("--quantization bitsandbytes", "these are: fp8"),
        ("--chunked-prefill-size -1", "always a limit"),
        ("--tp 2 --dp 2 --enable-dp-attention --max-running-requests 0", "--max-running 0"),
        ("--tokenizer-revision v2", "must equal --revision"),
        ("--headless", "--node-rank above 0"),
        ("--max-modle-len 5", "did you mean --max-model-len?"),
        ("--frobnicate", "leave it out"),
    ],
)
def test_refused_with_what_to_use(flags, advice, capsys):
    with pytest.raises((SystemExit, EngineError)) as refusal:
        understood(f"m {flags}")
    assert advice in f"{refusal.value}{capsys.readouterr().err}"


@pytest.mark.full
def test_a_vllm_command_serves(tmp_path):
    port = free_endpoint().rpartition(":")[2]
    line = f"""--model demo -tp 1 --device cpu --max_model_len 1k --port {port} --served-model-name a b --enforce-eager
        --enable-auto-tool-choice --tool-call-parser hermes -sc.method mtp --endpoint ipc://{tmp_path}/socket"""
    server = Program([*COMMAND, "serve", *line.split()], tmp_path / "log", "", {})
    try:
        server.says("ready at")
        body = {"model": "b", "prompt": PROMPT, "temperature": 0, "max_tokens": 40}
        answer = httpx.post(f"http://127.0.0.1:{port}/v1/completions", json=body, timeout=DEADLINE, trust_env=False)
        assert answer.json()["choices"][0]["text"] == ANSWER
        assert "context: 1,000 tokens" in server.output and "no effect from --enable-auto-tool-choice" in server.output
        assert "no HTTP" not in server.output and "requests with tools will be refused" in server.output
    finally:
        server.kill()


# The flags of 0.1.0, by command.
PLANNED = "dtype quantize kv-dtype draft-tokens memory-fraction"
ENGINE = f"""{PLANNED} tp dp ep moe-dispatch dense-tp redundant-experts device share-gpu trust-remote-code chat-template
    max-model-len max-running max-step-tokens kv-tokens max-queue max-restarts step-timeout start-timeout drain-timeout
    page-size deterministic no-prefix-cache no-cuda-graphs enable-dp-attention enable-expert-parallel"""
SERVING = f"{ENGINE} insecure allow-admin http-port http-host api-key served-model-name"
SAMPLING = "max-tokens temperature top-p top-k seed stop"
RELEASED = {
    "serve": f"{SERVING} endpoint nnodes node-rank dist-init-addr",
    "status": "watch json interval",
    "demo": f"{SERVING} endpoint",
    "generate": f"{SERVING} endpoint {SAMPLING} input output",
    "chat": f"{SERVING} endpoint {SAMPLING} system",
    "plan": f"{PLANNED} json gpus gpu-memory gpus-per-node memory-rate batch context",
    "verify": f"{ENGINE} reference layers tolerance mean-tolerance",
    "bench": f"{SERVING} json rows runs checkpoint-dir",
    "bench --endpoint": "json rate concurrency requests input prompt-tokens output-tokens seed",
    "bench host": "json rows runs",
    "bench kernels": "json",
}


@pytest.mark.parametrize("name", RELEASED)
def test_every_released_abbreviation_means_what_it_did(name):
    command = all_commands()[1][name]
    add_peer_flags(command)
    flags = [f"--{each}" for each in (*RELEASED[name].split(), "help")]
    for flag in flags:
        prefixes = [flag[:end] for end in range(3, len(flag))]
        unique = [prefix for prefix in prefixes if sum(other.startswith(prefix) for other in flags) == 1]
        assert set(command.spelt_out([*unique, flag])) == {flag}


@pytest.mark.parametrize(
    ("words", "meaning"),
    [
        (["generate", "-1x", "m"], {"model": "m", "prompts": ["-1x"]}),
        (["generate", "m", "-n x", "-q=1 2", "--tp_size x"], {"prompts": ["-n x", "-q=1 2", "--tp_size x"]}),
        (["generate", "m", "--served-model-name", "a", "b"], {"served_model_name": "a", "prompts": ["b"]}),
        (["serve", "--served-model-name", "a", "m"], {"served_model_name": "a", "model": "m"}),
        (["status", "--json", "--model-path", "ipc://a"], {"endpoint": "ipc://a"}),
        (["demo", "5", "--model-path=7"], {"numbers": [7, 5]}),
    ],
)
def test_released_command_lines(words, meaning):
    assert {name: getattr(parse(words), name) for name in meaning} == meaning
