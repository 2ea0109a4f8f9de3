"""Each command's arguments and help. Nothing here imports torch, so `--help` answers at once."""

import re
import shutil
import textwrap
from argparse import SUPPRESS, ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Collection
from importlib import metadata
from typing import Any, NoReturn

from latentserve.launch.options import Options
from latentserve.protocol import DEFAULT_ENDPOINT

from .aliases import MODEL_PATH, RENAMED
from .flags import GROUPS, add_engine_flags, add_sampling_flags, amount, count, span

MODEL_HELP = "a folder, a Hugging Face id or `demo`"
TARGET_HELP = f"{MODEL_HELP}; or a running server, such as {DEFAULT_ENDPOINT}"
# Flags that came after 0.1.0. An abbreviation that also fits an older flag keeps its meaning.
LATER_FLAGS = {
    "--load-format",
    "--log-level",
    "--log-format",
    "--log-text",
    "--ignore-fields",
    "--split-special-tokens",
}


class _Parser(ArgumentParser):
    def __init__(self, description: str, examples: list[str], **settings: Any) -> None:
        super().__init__(
            description=textwrap.fill(description, max(40, shutil.get_terminal_size().columns - 2)),
            epilog="examples:" + "".join(f"\n  latentserve {example}" for example in examples),
            formatter_class=RawDescriptionHelpFormatter,
            **settings,
        )
        self._negative_number_matcher = re.compile(r"-(?!-?[A-Za-z])")  # a prompt such as "-1+2" is no flag either

    def _get_option_tuples(self, option_string: str) -> list[Any]:
        """The flags that `option_string` abbreviates. Aliases are spelt out, or `--max-run` would be ambiguous."""
        found = [each for each in super()._get_option_tuples(option_string) if each[1] not in (*RENAMED, MODEL_PATH)]
        return [each for each in found if each[1] not in LATER_FLAGS] or found

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"latentserve: error: {message} (see `{self.prog} --help`)\n")


def _command(commands: Any, usage: str, function: str, summary: str, *examples: str) -> ArgumentParser:
    """`usage` is the name, in lower case, and the positionals. `function` is `module:name` in this package."""
    name = re.split(r" [A-Z\[]", usage)[0]
    parser = commands.add_parser(
        name, usage=f"latentserve {usage} [flags]", help=summary, description=summary, examples=examples
    )
    parser.set_defaults(function=function, takes_options=False, complain=parser.error)
    parser.add_argument("command", help=SUPPRESS)  # without a first positional, Python 3.11 loses a `--` after flags
    if "MODEL" in usage:
        parser.add_argument(MODEL_PATH, dest="from_flag", help=SUPPRESS)
    return parser


def _add_serving(commands: Any) -> None:
    serve = _command(
        commands, "serve MODEL", "cli.serve:serve", f"serve a model, by default at {DEFAULT_ENDPOINT}",
        "serve demo",
        "serve deepseek-ai/DeepSeek-V2-Lite-Chat --http-port 8000",
        "serve deepseek-ai/DeepSeek-V3 --dp 8",
    )  # fmt: skip
    serve.add_argument("model", nargs="?", metavar="MODEL", help=MODEL_HELP)
    nodes = serve.add_argument_group("several nodes, without torchrun")
    nodes.add_argument("--nnodes", type=count, default=1, metavar="N", help="nodes; they share the workers evenly")
    nodes.add_argument("--node-rank", type=int, metavar="R", help="this node's rank, from 0; clients connect to node 0")
    nodes.add_argument("--dist-init-addr", metavar="HOST:PORT", help="where node 0 waits for the others")
    add_engine_flags(serve)

    status = _command(
        commands, "status [ADDRESS]", "tools.status:status", "show a running server's load, speed and cache",
        "status --watch",
        "status ipc:///run/latentserve.sock --json",
    )  # fmt: skip
    status.add_argument("endpoint", nargs="?", default=DEFAULT_ENDPOINT, metavar="ADDRESS",
                        help=f"the server's address (default: {DEFAULT_ENDPOINT})")  # fmt: skip
    status.add_argument("--watch", action="store_true", help="keep the view up to date, until Ctrl-C")
    status.add_argument("--json", action="store_true", help="print JSON; with --watch, one line for each reading")
    status.add_argument("--interval", type=amount, default=1.0, metavar="S",
                        help="seconds over which rates are measured (default: 1)")  # fmt: skip


def _add_talking(commands: Any) -> None:
    demo = _command(
        commands, "demo [NUMBER ...]", "cli.prompting:demo",
        "run the built-in model at dp 2 / ep 2 and stream some answers",
        "demo",
        "demo 1234 --tp 2 --dp 1",
    )  # fmt: skip
    demo.add_argument("numbers", nargs="*", type=int, metavar="NUMBER", help="numbers to spell, below a billion")
    add_engine_flags(demo)

    generate = _command(
        commands, "generate MODEL [PROMPT ...]", "cli.prompting:generate", "continue prompts",
        "generate demo 1234 56",
        f"generate {DEFAULT_ENDPOINT} --max-tokens 200 < prompt.txt",
        "generate demo --input prompts.jsonl --output results.jsonl",
    )  # fmt: skip
    generate.add_argument("model", nargs="?", metavar="MODEL", help=TARGET_HELP)
    generate.add_argument(
        "prompts", nargs="*", metavar="PROMPT", default=[], help="texts to continue (default: standard input)"
    )
    batch = generate.add_argument_group("a batch")
    batch.add_argument("--input", metavar="FILE",
                       help='JSON Lines of "text", {"prompt": ...} or {"messages": [...]}')  # fmt: skip
    batch.add_argument("--output", metavar="FILE",
                       help="the file of results; a new run resumes it (default: standard output)")  # fmt: skip
    add_sampling_flags(generate)
    add_engine_flags(generate)

    chat = _command(
        commands, "chat MODEL", "cli.prompting:chat", "talk to a model",
        "chat HuggingFaceTB/SmolLM2-135M-Instruct",
        f"chat {DEFAULT_ENDPOINT} --system 'Be brief.' --temperature 0.6",
    )  # fmt: skip
    chat.add_argument("model", nargs="?", metavar="MODEL", help=TARGET_HELP)
    chat.add_argument("--system", metavar="TEXT", help="a system message")
    add_sampling_flags(chat)
    add_engine_flags(chat)


def _add_layout_tools(commands: Any) -> None:
    plan = _command(
        commands, "plan MODEL", "tools.plan:plan", "compare a model's layouts on some GPUs, from its config",
        "plan deepseek-ai/DeepSeek-V3 --gpus 8 --gpu-memory 141",
        "plan config.json --gpus 16 --batch 512 --kv-dtype fp8",
    )  # fmt: skip
    plan.add_argument("model", nargs="?", metavar="MODEL", help=f"{MODEL_HELP}; or a config.json")
    plan.add_argument("--json", action="store_true", help="print JSON, not a table")
    gpus = plan.add_argument_group("GPUs")
    gpus.add_argument("--gpus", type=count, metavar="N", help="how many GPUs (default: this machine's, or 8)")
    gpus.add_argument("--gpu-memory", type=amount, metavar="GIB",
                      help="each GPU's memory (default: this machine's, or 80)")  # fmt: skip
    gpus.add_argument("--gpus-per-node", type=count, default=8, metavar="N", help="GPUs in one node (default: 8)")
    gpus.add_argument("--memory-rate", type=amount, metavar="TB/S",
                      help="each GPU's memory bandwidth (default: 3.03, an H100's)")  # fmt: skip
    step = plan.add_argument_group("the decode step to estimate")
    step.add_argument("--batch", type=count, default=128, metavar="N", help="requests on all GPUs (default: 128)")
    step.add_argument("--context", type=count, default=4096, metavar="N", help="tokens a request (default: 4096)")
    add_engine_flags(plan, ["dtype", "quantize", "kv_dtype", "draft_tokens", "memory_fraction"])

    verify = _command(
        commands, "verify MODEL", "tools.verify:verify", "check a layout's logprobs against a reference",
        "verify demo --tp 2 --dp 2 --device cpu --reference transformers",
        "verify deepseek-ai/DeepSeek-V3 --dp 8 --layers 5",
    )  # fmt: skip
    verify.add_argument("model", nargs="?", metavar="MODEL", help=MODEL_HELP)
    check = verify.add_argument_group("the check")
    check.add_argument("--reference", choices=["one-rank", "transformers"], default="one-rank",
                       help="this engine on one rank (default), or transformers in float32 on the CPU")  # fmt: skip
    check.add_argument("--layers", type=count, metavar="N", help="keep the first N layers, so that the reference fits")
    check.add_argument("--tolerance", type=amount, metavar="X",
                       help="limit on the largest logprob difference "
                            "(default: 0.001 in float32, else none)")  # fmt: skip
    check.add_argument("--mean-tolerance", type=amount, metavar="X",
                       help="limit on the mean logprob difference "
                            "(default: 0.001 in float32, 0.25 in 16 bits, 0.75 if quantised)")  # fmt: skip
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
    load.add_argument("--endpoint", dest="from_flag", nargs="?", help=SUPPRESS)
    load.add_argument("endpoint", nargs="?", metavar="ADDRESS", help="the server's tcp://HOST:PORT or ipc://PATH")
    load.add_argument("--json", metavar="FILE", help="also write the results here")
    pace = load.add_argument_group("pace (default: all at once)").add_mutually_exclusive_group()
    pace.add_argument("--rate", type=amount, metavar="X", help="requests a second, as Poisson arrivals")
    pace.add_argument("--concurrency", type=count, metavar="N", help="requests that are open at any time")
    what = load.add_argument_group("requests")
    what.add_argument("--requests", type=count, metavar="N", help="requests to send (default: 256, or all of --input)")
    source = what.add_mutually_exclusive_group()
    source.add_argument("--input", metavar="FILE", help="JSON Lines, as for `generate`")
    source.add_argument("--prompt-tokens", type=span, default="100-1024", metavar="N[-M]",
                        help="lengths of random prompts (default: 100-1024)")  # fmt: skip
    what.add_argument("--output-tokens", type=span, metavar="N[-M]",
                      help="exact lengths of answers (default: 100-1024; with --input, until they end)")  # fmt: skip
    what.add_argument("--seed", type=int, default=0, metavar="N", help="seeds the lengths and arrivals (default: 0)")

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


def _split_command(words: list[str], names: Collection[str]) -> tuple[str, list[str]]:
    """The command's name, and the words after it. argparse has no sub-commands beside a positional, `bench`'s MODEL."""
    if len(words) > 1 and " ".join(words[:2]) in ("bench host", "bench kernels"):
        return " ".join(words[:2]), words[2:]
    if words[:1] == ["bench"] and any(word.partition("=")[0] == "--endpoint" for word in words):
        return "bench --endpoint", words[1:]
    return (words[0], words[1:]) if words and words[0] in names else ("", words)


def _fill_positional(parser: ArgumentParser, args: Namespace, name: str, metavar: str) -> None:
    """MODEL may come as the value of --model-path, and a server's ADDRESS as that of --endpoint."""
    given = getattr(args, name)
    if args.from_flag is not None:
        setattr(args, name, args.from_flag)
        if given != parser.get_default(name):
            if "prompts" not in args:
                parser.error(f"unrecognized arguments: {given}")
            args.prompts = [given, *args.prompts]
    elif given is None and len(getattr(args, "served_model_name", ())) > 1:
        setattr(args, name, args.served_model_name.pop())
    elif given is None:
        parser.error(f"the following arguments are required: {metavar}")


def parse(words: list[str]) -> Namespace:
    examples = ["demo", "serve deepseek-ai/DeepSeek-V2-Lite-Chat", f"chat {DEFAULT_ENDPOINT}", "COMMAND --help"]
    overview = _Parser("Serve MLA + MoE language models.", examples, prog="latentserve")
    overview.add_argument("--version", action="version", version=f"latentserve {_version()}")
    commands = overview.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for add in (_add_serving, _add_talking, _add_layout_tools, _add_benchmarks):
        add(commands)
    name, rest = _split_command(words, commands.choices)
    if not name:
        overview.parse_args(words[:1])  # prints the help, the version or what is wrong
        overview.error("the first word must be a command")
    parser = commands.choices[name]  # a sub-parser takes flags between its positionals only when it is called directly
    args = parser.parse_intermixed_args([name, *rest])
    if "model" in args:
        _fill_positional(parser, args, "model", "MODEL")
    elif name == "bench --endpoint":
        _fill_positional(parser, args, "endpoint", "ADDRESS")
    return args
