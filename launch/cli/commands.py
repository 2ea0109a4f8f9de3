"""Each command's arguments and help. Nothing here imports torch, so `--help` answers at once."""

from typing import Any

from latentserve._version import version
from latentserve.launch.options import Options
from latentserve.protocol import DEFAULT_ENDPOINT

from .command import Command, Parser
from .flags import GROUPS, add_engine_flags, add_sampling_flags
from .values import amount, count, span

MODEL_HELP = "a folder, a Hugging Face id or `demo`"
TARGET_HELP = f"{MODEL_HELP}; or a running server, such as {DEFAULT_ENDPOINT}"
CONFIG_OPTIONS = ("revision", "download_dir", "hf_overrides")


def _add_serving(commands: Any) -> list[Command]:
    serve = Command(
        commands, "serve MODEL", "cli.serve:serve", f"serve a model, by default at {DEFAULT_ENDPOINT}",
        "serve demo",
        "serve deepseek-ai/DeepSeek-V2-Lite-Chat --http-port 8000",
        "serve deepseek-ai/DeepSeek-V3 --dp 8",
    )  # fmt: skip
    serve.add("model", nargs="?", metavar="MODEL", help=MODEL_HELP)
    nodes = serve.group("several nodes, without torchrun")
    nodes("--nnodes", type=count, default=1, metavar="N", help="nodes; they share the workers evenly")
    nodes("--node-rank", type=int, metavar="R", help="this node's rank, from 0; clients connect to node 0")
    nodes("--dist-init-addr", metavar="HOST:PORT", help="where node 0 waits for the others")
    add_engine_flags(serve)

    status = Command(
        commands, "status [ADDRESS]", "tools.status:status", "show a running server's load, speed and cache",
        "status --watch",
        "status http://127.0.0.1:8000",
        "status ipc:///run/latentserve.sock --json",
    )  # fmt: skip
    status.add(
        "endpoint",
        nargs="?",
        default=DEFAULT_ENDPOINT,
        metavar="ADDRESS",
        help=f"the server's address or http:// URL (default: {DEFAULT_ENDPOINT})",
    )
    status.add("--watch", action="store_true", help="keep the view up to date, until Ctrl-C")
    status.add("--json", action="store_true", help="print JSON; with --watch, one line for each reading")
    status.add(
        "--interval", type=amount, default=1.0, metavar="S", help="seconds over which rates are measured (default: 1)"
    )
    status.add("--api-key", metavar="KEY", help="the bearer token, for an http:// address")
    return [serve, status]


def _add_talking(commands: Any) -> list[Command]:
    demo = Command(
        commands, "demo [NUMBER ...]", "cli.prompting:demo",
        "run the built-in model at dp 2 / ep 2 and stream some answers",
        "demo",
        "demo 1234 --tp 2 --dp 1",
    )  # fmt: skip
    demo.add("numbers", nargs="*", type=int, metavar="NUMBER", help="numbers to spell, below a billion")
    add_engine_flags(demo)

    generate = Command(
        commands, "generate MODEL [PROMPT ...]", "cli.prompting:generate", "continue prompts",
        "generate demo 1234 56",
        f"generate {DEFAULT_ENDPOINT} --max-tokens 200 < prompt.txt",
        "generate demo --input prompts.jsonl --output results.jsonl",
    )  # fmt: skip
    generate.add("model", nargs="?", metavar="MODEL", help=TARGET_HELP)
    generate.add("prompts", nargs="*", metavar="PROMPT", default=[], help="texts to continue (default: standard input)")
    batch = generate.group("a batch")
    batch("--input", metavar="FILE", help='JSON Lines of "text", {"prompt": ...} or {"messages": [...]}')
    batch("--output", metavar="FILE", help="the file of results; a new run resumes it (default: standard output)")
    add_sampling_flags(generate)
    add_engine_flags(generate)

    chat = Command(
        commands, "chat MODEL", "cli.prompting:chat", "talk to a model",
        "chat HuggingFaceTB/SmolLM2-135M-Instruct",
        f"chat {DEFAULT_ENDPOINT} --system 'Be brief.' --temperature 0.6",
    )  # fmt: skip
    chat.add("model", nargs="?", metavar="MODEL", help=TARGET_HELP)
    chat.add("--system", metavar="TEXT", help="a system message")
    add_sampling_flags(chat)
    add_engine_flags(chat)
    return [demo, generate, chat]


def _add_layout_tools(commands: Any) -> list[Command]:
    plan = Command(
        commands, "plan MODEL", "tools.plan:plan", "compare a model's layouts on some GPUs, from its config",
        "plan deepseek-ai/DeepSeek-V3 --gpus 8 --gpu-memory 141",
        "plan config.json --gpus 16 --batch 512 --kv-dtype fp8",
    )  # fmt: skip
    plan.add("model", nargs="?", metavar="MODEL", help=f"{MODEL_HELP}; or a config.json")
    plan.add("--json", action="store_true", help="print JSON, not a table")
    gpus = plan.group("GPUs")
    gpus("--gpus", type=count, metavar="N", help="how many GPUs (default: this machine's, or 8)")
    gpus("--gpu-memory", type=amount, metavar="GIB", help="each GPU's memory (default: this machine's, or 80)")
    gpus("--gpus-per-node", type=count, default=8, metavar="N", help="GPUs in one node (default: 8)")
    gpus("--memory-rate", type=amount, metavar="TB/S", help="each GPU's memory bandwidth (default: 3.03, an H100's)")
    step = plan.group("the decode step to estimate")
    step("--batch", type=count, default=128, metavar="N", help="requests on all GPUs (default: 128)")
    step("--context", type=count, default=4096, metavar="N", help="tokens a request (default: 4096)")
    add_engine_flags(plan, ["dtype", "quantize", "kv_dtype", "draft_tokens", "memory_fraction", *CONFIG_OPTIONS])

    verify = Command(
        commands, "verify MODEL", "tools.verify:verify", "check a layout's logprobs against a reference",
        "verify demo --tp 2 --dp 2 --device cpu --reference transformers",
        "verify deepseek-ai/DeepSeek-V3 --dp 8 --layers 5",
    )  # fmt: skip
    verify.add("model", nargs="?", metavar="MODEL", help=MODEL_HELP)
    check = verify.group("the check")
    check(
        "--reference",
        choices=["one-rank", "transformers"],
        default="one-rank",
        help="this engine on one rank (default), or transformers in float32 on the CPU",
    )
    check("--layers", type=count, metavar="N", help="keep the first N layers, so that the reference fits")
    check(
        "--tolerance",
        type=amount,
        metavar="X",
        help="limit on the largest logprob difference (default: 0.001 in float32, else none)",
    )
    check(
        "--mean-tolerance",
        type=amount,
        metavar="X",
        help="limit on the mean logprob difference (default: 0.001 in float32, 0.25 in 16 bits, 0.75 if quantised)",
    )
    add_engine_flags(verify, [name for name in Options.__struct_fields__ if name not in GROUPS["connections"]])
    return [plan, verify]


def _add_benchmarks(commands: Any) -> list[Command]:
    bench = Command(
        commands, "bench [MODEL]", "tools.bench.engine:bench", "start an engine, and measure latency and throughput",
        "bench --runs 3",
        "bench demo --rows decode_b1_ms first_token_1k_ms",
        "bench v3-fp8 --tp 8 --one-rank",
        "bench --endpoint ADDRESS --help",
        "bench host --help",
        "bench collectives --tp 8",
        "bench kernels",
    )  # fmt: skip
    bench.add(
        "model",
        nargs="?",
        default="v2-lite",
        metavar="MODEL",
        help=f"{MODEL_HELP}; or, with random weights, a config.json or a shape: `v2-lite` (default), "
        "`v3-tp8-rank`, `v3-fp8`, or another in docs/benchmarks.md",
    )
    bench.add("--one-rank", action="store_true", help="run only rank 0 of the layout, without collectives")
    bench.add("--json", default="bench.json", metavar="FILE", help="where to write the results")
    bench.add("--rows", nargs="+", metavar="ROW", help="measure only these rows")
    bench.add("--runs", type=count, default=1, metavar="N", help="a row is the median of N (default: 1)")
    bench.add("--checkpoint-dir", metavar="DIR", help="keep a generated checkpoint here, and reuse it")
    add_engine_flags(bench, [name for name in Options.__struct_fields__ if name != "endpoint"])

    load = Command(
        commands, "bench --endpoint ADDRESS", "tools.bench.load:bench_load", "put load on a running server",
        f"bench --endpoint {DEFAULT_ENDPOINT} --concurrency 64",
        f"bench --endpoint {DEFAULT_ENDPOINT} --rate 5 --input chats.jsonl",
        "bench --endpoint http://127.0.0.1:8000 --concurrency 64",
    )  # fmt: skip
    load.add("endpoint", metavar="ADDRESS", help="tcp://HOST:PORT, ipc://PATH, or any OpenAI-style server's URL")
    load.add("--json", metavar="FILE", help="also write the results here")
    pace = load.parser.add_argument_group("pace (default: all at once)").add_mutually_exclusive_group()
    load.add_to(pace, "--rate", type=amount, metavar="X", help="requests a second, as Poisson arrivals")
    load.add_to(pace, "--concurrency", type=count, metavar="N", help="requests that are open at any time")
    what = load.parser.add_argument_group("requests")
    load.add_to(what, "--requests", type=count, metavar="N", help="requests to send (default: 256, or all of --input)")
    source = what.add_mutually_exclusive_group()
    load.add_to(source, "--input", metavar="FILE", help="JSON Lines, as for `generate`")
    load.add_to(
        source,
        "--prompt-tokens",
        type=span,
        default="100-1024",
        metavar="N[-M]",
        help="lengths of random prompts (default: 100-1024)",
    )
    load.add_to(
        what,
        "--output-tokens",
        type=span,
        metavar="N[-M]",
        help="exact lengths of answers (default: 100-1024; with --input, until they end)",
    )
    load.add_to(what, "--seed", type=int, default=0, metavar="N", help="seeds the lengths and arrivals (default: 0)")
    http = load.group("over HTTP")
    http("--model", metavar="NAME", help="the model to ask for (default: the first that the server lists)")
    http("--api-key", metavar="KEY", help="the bearer token")

    host = Command(
        commands, "bench host [MODEL]", "tools.bench.host:bench_host",
        "measure the scheduler and tokenizer; needs no GPU",
        "bench host",
        "bench host deepseek-ai/DeepSeek-V3 --rows stream_tok_cpu_s",
    )  # fmt: skip
    host.add(
        "model",
        nargs="?",
        default="demo",
        metavar="MODEL",
        help=f"whose tokenizer to use: {MODEL_HELP} (default). No weights are read",
    )
    host.add("--json", metavar="FILE", help="also write the results here")
    host.add("--rows", nargs="+", metavar="ROW", help="measure only these rows")
    host.add("--runs", type=count, default=3, metavar="N", help="a row is the median of N (default: 3)")

    kernels = Command(
        commands, "bench kernels", "tools.bench.kernels:bench_kernels",
        "time each hot kernel on the GPU, beside its floor",
        "bench kernels",
    )  # fmt: skip
    kernels.add("--json", default="bench-kernels.json", metavar="FILE", help="where to write the results")

    collectives = Command(
        commands, "bench collectives", "tools.bench.collectives:bench_collectives",
        "check and time the peer kernels and NCCL on this node's GPUs",
        "bench collectives --tp 8",
        "bench collectives --tp 8 --streams",
    )  # fmt: skip
    collectives.add("--tp", type=count, metavar="N", help="ranks (default: one for each GPU)")
    collectives.add("--hidden-size", type=count, default=7168, metavar="N", help="a token's width (default: 7168)")
    collectives.add(
        "--max-tokens", type=count, default=1024, metavar="N", help="the largest size to time (default: 1024 a rank)"
    )
    collectives.add("--share-gpu", action="store_true", help="let processes share a GPU: it checks, but is slow")
    collectives.add("--streams", action="store_true", help="time one all-reduce, with CUDA streams of one GPU as ranks")
    collectives.add("--json", metavar="FILE", help="also write the results here")
    return [bench, load, host, kernels, collectives]


def all_commands() -> tuple[Parser, dict[str, Command]]:
    """The parser of `latentserve` alone, and the commands by their names."""
    examples = ["demo", "serve deepseek-ai/DeepSeek-V2-Lite-Chat", f"chat {DEFAULT_ENDPOINT}", "COMMAND --help"]
    overview = Parser("Serve MLA + MoE language models.", examples, prog="latentserve")
    overview.add_argument("--version", action="version", version=f"latentserve {version()}")
    commands = overview.add_subparsers(title="commands", required=True, metavar="COMMAND")
    adders = _add_serving, _add_talking, _add_layout_tools, _add_benchmarks
    return overview, {command.name: command for add in adders for command in add(commands)}
