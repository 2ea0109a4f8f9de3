"""Each command's arguments and help. Nothing here imports torch, so `--help` answers at once."""

import re
import shutil
import textwrap
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from importlib import metadata
from typing import Any, NoReturn

from latentserve.launch.options import Options
from latentserve.protocol import DEFAULT_ENDPOINT

from .aliases import in_own_words
from .flags import GROUPS, add_engine_flags, add_sampling_flags, amount, count, span

MODEL_HELP = "a folder, a Hugging Face id or `demo`"
TARGET_HELP = f"{MODEL_HELP}; or a running server, such as {DEFAULT_ENDPOINT}"


class _Parser(ArgumentParser):
    def __init__(self, description: str, examples: list[str], **settings: Any) -> None:
        super().__init__(
            description=textwrap.fill(description, max(40, shutil.get_terminal_size().columns - 2)),
            epilog="examples:" + "".join(f"\n  latentserve {example}" for example in examples),
            formatter_class=RawDescriptionHelpFormatter,
            **settings,
        )

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"latentserve: error: {message} (see `{self.prog} --help`)\n")


def _command(commands: Any, usage: str, function: str, summary: str, *examples: str) -> ArgumentParser:
    """`usage` is the name, in lower case, and the positionals. `function` is `module:name` in this package."""
    name = re.split(r" [A-Z\[]", usage)[0]
    parser = commands.add_parser(
        name, usage=f"latentserve {usage} [flags]", help=summary, description=summary, examples=examples
    )
    parser.set_defaults(function=function, takes_options=False, complain=parser.error)
    return parser


def _add_serving(commands: Any) -> None:
    serve = _command(
        commands, "serve MODEL", "cli.serve:serve", f"serve a model, by default at {DEFAULT_ENDPOINT}",
        "serve demo",
        "serve deepseek-ai/DeepSeek-V2-Lite-Chat --http-port 8000",
        "serve deepseek-ai/DeepSeek-V3 --dp 8",
    )  # fmt: skip
    serve.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    nodes = serve.add_argument_group("several nodes, without torchrun")
    nodes.add_argument("--nnodes", type=count, default=1, metavar="N", help="that share the tp x dp workers evenly")
    nodes.add_argument("--node-rank", type=int, metavar="R", help="this node's, from 0; clients connect to node 0")
    nodes.add_argument("--dist-init-addr", metavar="HOST:PORT", help="where node 0 waits for the others")
    add_engine_flags(serve)

    status = _command(
        commands, "status [ADDRESS]", "tools.status:status", "show a running server's load, speed and cache",
        "status --watch",
        "status ipc:///run/latentserve.sock --json",
    )  # fmt: skip
    status.add_argument("endpoint", nargs="?", default=DEFAULT_ENDPOINT, metavar="ADDRESS", help="default: %(default)s")
    status.add_argument("--watch", action="store_true", help="keep it up to date, until Ctrl-C")
    status.add_argument("--json", action="store_true", help="print JSON; with --watch, one line for each reading")
    status.add_argument("--interval", type=amount, default=1.0, metavar="S", help="that rates are over (default: 1)")


def _add_talking(commands: Any) -> None:
    demo = _command(
        commands, "demo [NUMBER ...]", "cli.prompting:demo",
        "run the built-in model at dp 2 / ep 2 and stream some answers",
        "demo",
        "demo 1234 --tp 2 --dp 1",
    )  # fmt: skip
    demo.add_argument("numbers", nargs="*", type=int, metavar="NUMBER", help="below a billion")
    add_engine_flags(demo)

    generate = _command(
        commands, "generate MODEL [PROMPT ...]", "cli.prompting:generate", "continue prompts",
        "generate demo 1234 56",
        f"generate {DEFAULT_ENDPOINT} --max-tokens 200 < prompt.txt",
        "generate demo --input prompts.jsonl --output results.jsonl",
    )  # fmt: skip
    generate.add_argument("model", metavar="MODEL", help=TARGET_HELP)
    generate.add_argument(
        "prompts", nargs="*", metavar="PROMPT", default=[], help="default: standard input, as one prompt"
    )
    batch = generate.add_argument_group("a batch")
    batch.add_argument("--input", metavar="FILE",
                       help='JSON Lines of "text", {"prompt": ...} or {"messages": [...]}')  # fmt: skip
    batch.add_argument("--output", metavar="FILE",
                       help="for the results; a new run resumes it (default: standard output)")  # fmt: skip
    add_sampling_flags(generate)
    add_engine_flags(generate)

    chat = _command(
        commands, "chat MODEL", "cli.prompting:chat", "talk to a model",
        "chat HuggingFaceTB/SmolLM2-135M-Instruct",
        f"chat {DEFAULT_ENDPOINT} --system 'Be brief.' --temperature 0.6",
    )  # fmt: skip
    chat.add_argument("model", metavar="MODEL", help=TARGET_HELP)
    chat.add_argument("--system", metavar="TEXT", help="a system message")
    add_sampling_flags(chat)
    add_engine_flags(chat)


def _add_layout_tools(commands: Any) -> None:
    plan = _command(
        commands, "plan MODEL", "tools.plan:plan", "compare a model's layouts on some GPUs, from its config",
        "plan deepseek-ai/DeepSeek-V3 --gpus 8 --gpu-memory 141",
        "plan config.json --gpus 16 --batch 512 --kv-dtype fp8",
    )  # fmt: skip
    plan.add_argument("model", metavar="MODEL", help=f"{MODEL_HELP}; or a config.json")
    plan.add_argument("--json", action="store_true", help="print JSON, not a table")
    gpus = plan.add_argument_group("GPUs")
    gpus.add_argument("--gpus", type=count, metavar="N", help="default: this machine's, or 8")
    gpus.add_argument("--gpu-memory", type=amount, metavar="GIB", help="of each (default: this machine's, or 80)")
    gpus.add_argument("--gpus-per-node", type=count, default=8, metavar="N", help="default: 8")
    gpus.add_argument("--memory-rate", type=amount, metavar="TB/S", help="default: 3.03, an H100's")
    step = plan.add_argument_group("the decode step to estimate")
    step.add_argument("--batch", type=count, default=128, metavar="N", help="requests in all (default: 128)")
    step.add_argument("--context", type=count, default=4096, metavar="N", help="tokens of each (default: 4096)")
    add_engine_flags(plan, ["dtype", "quantize", "kv_dtype", "draft_tokens", "memory_fraction"])

    verify = _command(
        commands, "verify MODEL", "tools.verify:verify", "check a layout's logprobs against a reference",
        "verify demo --tp 2 --dp 2 --device cpu --reference transformers",
        "verify deepseek-ai/DeepSeek-V3 --dp 8 --layers 5",
    )  # fmt: skip
    verify.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    check = verify.add_argument_group("the check")
    check.add_argument("--reference", choices=["one-rank", "transformers"], default="one-rank",
                       help="this engine on one rank (default), or transformers in float32 on the CPU")  # fmt: skip
    check.add_argument("--layers", type=count, metavar="N", help="keep only the first N, so that the reference fits")
    check.add_argument("--tolerance", type=amount, metavar="X",
                       help="of the largest difference (default: 0.001 in float32, else none)")  # fmt: skip
    check.add_argument("--mean-tolerance", type=amount, metavar="X",
                       help="of the mean (default: 0.001 in float32, 0.25 in 16 bits, 0.75 if quantised)")  # fmt: skip
    add_engine_flags(verify, [name for name in Options.__struct_fields__ if name not in GROUPS["connections"]])


def _add_benchmarks(commands: Any) -> None:
    bench = _command(
        commands, "bench [MODEL]", "tools.bench.engine:bench", "start an engine, and measure latency and throughput",
        "bench --runs 3",
        "bench demo --rows decode_b1_ms first_token_1k_ms",
        "bench v3-fp8 --tp 8 --one-rank",
        "bench --endpoint ADDRESS --help",
        "bench host --help",
        "bench kernels",
    )  # fmt: skip
    bench.add_argument("model", nargs="?", default="v2-lite", metavar="MODEL",
                       help=f"{MODEL_HELP}; or, with random weights, a config.json, `v2-lite` (default), "
                            "`v3-slice-fp8`, `v3-tp8-rank` or `v3-fp8`")  # fmt: skip
    bench.add_argument("--one-rank", action="store_true", help="run only rank 0 of the layout, without collectives")
    bench.add_argument("--json", default="bench.json", metavar="FILE", help="where to write the results")
    bench.add_argument("--rows", nargs="+", metavar="ROW", help="measure only these rows")
    bench.add_argument("--runs", type=count, default=1, metavar="N", help="a row is the median of N (default: 1)")
    bench.add_argument("--checkpoint-dir", metavar="DIR", help="keep a generated checkpoint here, and reuse it")
    add_engine_flags(bench, [name for name in Options.__struct_fields__ if name != "endpoint"])

    load = _command(
        commands, "bench --endpoint ADDRESS", "tools.bench.load:bench_load", "put load on a running server",
        f"bench --endpoint {DEFAULT_ENDPOINT} --concurrency 64",
        f"bench --endpoint {DEFAULT_ENDPOINT} --rate 5 --input chats.jsonl",
    )  # fmt: skip
    load.add_argument("endpoint", metavar="ADDRESS", help="the server's tcp://HOST:PORT or ipc://PATH")
    load.add_argument("--json", metavar="FILE", help="also write the results here")
    pace = load.add_argument_group("pace (default: all at once)").add_mutually_exclusive_group()
    pace.add_argument("--rate", type=amount, metavar="X", help="requests a second, arriving at random")
    pace.add_argument("--concurrency", type=count, metavar="N", help="requests that are open at any time")
    what = load.add_argument_group("requests")
    what.add_argument("--requests", type=count, metavar="N", help="how many (default: 256, or all of --input)")
    source = what.add_mutually_exclusive_group()
    source.add_argument("--input", metavar="FILE", help="JSON Lines, as for `generate`")
    source.add_argument("--prompt-tokens", type=span, default="100-1024", metavar="N[-M]",
                        help="lengths of random prompts (default: 100-1024)")  # fmt: skip
    what.add_argument("--output-tokens", type=span, metavar="N[-M]",
                      help="exact lengths of answers (default: 100-1024; with --input, until they end)")  # fmt: skip
    what.add_argument("--seed", type=int, default=0, metavar="N", help="of the lengths and arrivals (default: 0)")

    host = _command(
        commands, "bench host [MODEL]", "tools.bench.host:bench_host",
        "measure the scheduler and tokenizer; needs no GPU",
        "bench host",
        "bench host deepseek-ai/DeepSeek-V3 --rows stream_tok_cpu_s",
    )  # fmt: skip
    host.add_argument("model", nargs="?", default="demo", metavar="MODEL",
                      help=f"whose tokenizer to use: {MODEL_HELP} (default). No weights are read")  # fmt: skip
    host.add_argument("--json", metavar="FILE", help="also write the results here")
    host.add_argument("--rows", nargs="+", metavar="ROW", help="measure only these rows")
    host.add_argument("--runs", type=count, default=3, metavar="N", help="a row is the median of N (default: 3)")

    kernels = _command(
        commands, "bench kernels", "tools.bench.kernels:bench_kernels",
        "time each hot kernel on the GPU, beside its floor",
        "bench kernels",
    )  # fmt: skip
    kernels.add_argument("--json", default="bench-kernels.json", metavar="FILE", help="where to write the results")


def _version() -> str:
    try:
        return metadata.version("latentserve")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _with_whole_name(words: list[str]) -> list[str]:
    """Joins `bench` and the word that picks another benchmark, which is a command of its own."""
    if words[:1] != ["bench"]:
        return words
    if words[1:2] in (["host"], ["kernels"]):
        return [" ".join(words[:2]), *words[2:]]
    for at, word in enumerate(words):
        name, _, address = word.partition("=")
        if name == "--endpoint":
            return ["bench --endpoint", *words[1:at], *filter(None, [address]), *words[at + 1 :]]
    return words


def parse(words: list[str]) -> Namespace:
    examples = ["demo", "serve deepseek-ai/DeepSeek-V2-Lite-Chat", f"chat {DEFAULT_ENDPOINT}", "COMMAND --help"]
    parser = _Parser("Serve MLA + MoE language models.", examples, prog="latentserve")
    parser.add_argument("--version", action="version", version=f"latentserve {_version()}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True, metavar="COMMAND")
    for add in (_add_serving, _add_talking, _add_layout_tools, _add_benchmarks):
        add(commands)
    args, rest = parser.parse_known_args(in_own_words(_with_whole_name(words)))
    # argparse gives up on positionals that come after a flag.
    split = rest.index("--") if "--" in rest else len(rest)
    late = rest[:split] + rest[split + 1 :]
    if args.command == "generate" and not any(re.fullmatch(r"--?[A-Za-z]\S*", word) for word in rest[:split]):
        args.prompts += late
    elif args.command == "demo" and all(word.isdecimal() for word in late):
        args.numbers += map(int, late)
    elif rest:
        args.complain(f"unrecognized arguments: {' '.join(rest)}")
    return args
