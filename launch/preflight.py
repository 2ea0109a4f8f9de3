"""Everything that can be refused before a worker starts or a weight is read."""

import logging
import os
from pathlib import Path
from typing import Literal

import msgspec
import torch

from latentserve.errors import EngineError
from latentserve.models.config import ModelConfig
from latentserve.models.families.registry import read_config
from latentserve.models.layers.mla import LatentConfig
from latentserve.models.loading.files import (
    CODE_FILES,
    SMALL_FILES,
    WEIGHT_FILES,
    HubOptions,
    find_model,
    read_config_json,
)
from latentserve.models.loading.quantization import read_quantization
from latentserve.parallel.collectives import Collectives
from latentserve.parallel.layout import Layout
from latentserve.runtime.settings import HttpSettings, NodeSettings, Settings
from latentserve.runtime.worker.assembly import assemble
from latentserve.runtime.worker.routed_experts import routing_shape

from .machine import check_compiler
from .options import GPU_MAX_RUNNING, GPU_PAGE_SIZE, HTTP_HOST, OneRankOptions, Options
from .planning.fit import check_fit

# The shapes that get a CUDA graph. A longer step keeps the GPU busy for longer than Python needs to launch it.
GRAPH_ROWS = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 513, 32)]
GRAPH_TOKENS = [16, 64, *range(128, 1024, 128), *range(1024, 4097, 256)]
OVERLAP_TOKENS = 512
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")

logger = logging.getLogger(__name__)


def resolve_settings(model: str, options: Options, private_dir: Path, node: NodeSettings | None = None) -> Settings:
    """Fill in the defaults from the model's config and the machine."""
    gpus = 0 if options.device == "cpu" else torch.cuda.device_count()
    if gpus:
        check_compiler()
    folder = find_model(model, SMALL_FILES, options.hub)
    family, config = read_config(folder, options.hf_overrides)
    _warn_of_idle_options(model, options, folder, config)
    # This refuses a format before any weight is downloaded.
    stored = read_quantization(folder, None, bool(options.quantize), torch.device("meta"), options.hf_overrides)
    if options.draft_tokens:
        family.draft_builder(config)
    if options.draft_tokens > (most := config.most_drafts or options.draft_tokens):
        raise EngineError(
            f"--draft-tokens {options.draft_tokens} is more than the {most} that this model drafts at once"
        )
    page_size = options.page_size or max(GPU_PAGE_SIZE if gpus else 16, config.page_multiple)
    if page_size % config.page_multiple:
        raise EngineError(f"--page-size must be a multiple of {config.page_multiple} for this model")
    layout = _choose_layout(options, config)
    if options.device == "cuda" and not gpus:
        raise EngineError("--device cuda: torch sees no GPU")
    if options.collectives == "peer" and not gpus:
        raise EngineError("--collectives peer needs GPUs")
    if options.deterministic and not gpus:
        raise EngineError("--deterministic needs a GPU: the CPU's products depend on the batch")
    if options.deterministic and layout.redundant_experts:
        raise EngineError("--deterministic excludes --redundant-experts: a token's place in the batch picks the copy")
    if node and 0 < gpus < node.workers and not options.share_gpu:
        raise EngineError(f"{node.workers} workers are on this node, and torch sees {gpus} GPUs. Add --share-gpu")
    one_rank = isinstance(options, OneRankOptions)
    if not node and not one_rank and 0 < gpus < layout.world and not options.share_gpu:
        raise EngineError(
            f"{layout} needs {layout.world} GPUs and torch sees {gpus}. Add --share-gpu or --device cpu, "
            f"or use one of: {_working_layouts(config, gpus)}"
        )
    max_model_len = options.max_model_len or config.max_position_embeddings
    if max_model_len > config.max_position_embeddings:
        raise EngineError(f"--max-model-len {max_model_len} is more than the model's {config.max_position_embeddings}")

    # An MLP holds all replicas' tokens at once.
    max_step_tokens = options.max_step_tokens or (max(2048, 8192 // layout.dp) if gpus else 512)
    max_running = options.max_running or (GPU_MAX_RUNNING if gpus else 64)
    max_running = min(max_running, max_step_tokens // (options.draft_tokens + 1))
    if not max_running:
        raise EngineError(
            f"--max-step-tokens {max_step_tokens} must be more than --draft-tokens {options.draft_tokens}"
        )
    graphs = gpus and not options.no_cuda_graphs
    settings = Settings(
        model=model,
        folder=str(folder),
        revision=options.revision,
        download_dir=options.hub.cache_dir,
        tokenizer_folder=_find_tokenizer(model, options),
        hf_overrides=options.hf_overrides or {},
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        routes_by_id=config.routes_by_id,
        layout=layout,
        one_rank=one_rank,
        collectives=_choose_collectives(options),
        overlap_tokens=_choose_overlap(options, config, layout, max_step_tokens),
        step_timeout=options.step_timeout or (120 if gpus else 600),
        load_format=options.load_format,
        device="cuda" if gpus else "cpu",
        dtype=_choose_dtype(options, config, gpus),
        quantize=bool(options.quantize or (options.quantization and not stored.is_stored)),
        fp8_cache=options.kv_dtype == "fp8",
        trust_remote_code=options.trust_remote_code,
        gpus=gpus,
        memory_fraction=options.memory_fraction,
        endpoint=options.endpoint or f"ipc://{private_dir}/clients",
        private_dir=str(private_dir),
        max_model_len=max_model_len,
        max_running=max_running,
        max_step_tokens=max_step_tokens,
        kv_tokens=options.kv_tokens,
        page_size=page_size,
        prefix_cache=not options.no_prefix_cache,
        graph_rows=_sizes_up_to(GRAPH_ROWS, max_running) if graphs else [],
        graph_tokens=_sizes_up_to(GRAPH_TOKENS, max_step_tokens) if graphs else [],
        draft_tokens=options.draft_tokens,
        deterministic=options.deterministic,
        max_queue=options.max_queue,
        allow_admin=options.allow_admin or not options.endpoint,  # no other user can reach the private socket
        chat_template=options.chat_template,
        split_special_tokens=options.split_special_tokens,
        ignore_fields=" ".join(_listed(options.ignore_fields)).replace(",", " ").split(),
        http=_http_settings(model, options),
        insecure=options.insecure,
        log_level=options.log_level,
        log_text=options.log_text,
        node=node,
    )
    return _with_routing_shape(settings) if options.return_routed_experts else settings


def _with_routing_shape(settings: Settings) -> Settings:
    unloaded = msgspec.structs.replace(settings, load_format="dummy")
    model, _ = assemble(unloaded, Collectives(settings.layout), torch.device("meta"))
    if not (shape := routing_shape(model)):
        raise EngineError(f"--return-routed-experts: {settings.model} has no experts")
    return msgspec.structs.replace(settings, routed_experts=shape)


def _warn_of_idle_options(model: str, options: Options, folder: Path, config: ModelConfig) -> None:
    if options.revision and os.path.isdir(os.path.expanduser(model)):
        logger.warning("--revision has no effect: %s is a folder", model)
    known = {*read_config_json(folder), *(field.encode_name for field in msgspec.structs.fields(config))}
    known |= {"architectures", "model_type", "quantization_config", "eos_token_id"}
    for key in sorted((options.hf_overrides or {}).keys() - known):
        logger.warning("--hf-overrides: %s has no effect: config.json lacks it, and this family does not read it", key)


def _find_tokenizer(model: str, options: Options) -> str | None:
    if options.tokenizer in (None, model):
        return None
    patterns = SMALL_FILES + CODE_FILES if options.trust_remote_code else SMALL_FILES
    try:
        folder = find_model(options.tokenizer or "", patterns, options.hub._replace(revision=None))
    except EngineError as error:
        raise EngineError(f"--tokenizer: {error}") from None
    if not any((folder / name).exists() for name in TOKENIZER_FILES):
        raise EngineError(f"--tokenizer: {options.tokenizer} has none of {', '.join(TOKENIZER_FILES)}")
    return str(folder)


def _choose_dtype(options: Options, config: ModelConfig, gpus: int) -> str:
    """DeepSeek's activations pass float16's range, though its quantised copies often state that type."""
    is_latent = isinstance(config, LatentConfig)
    if options.dtype == "float16" and is_latent:
        logger.warning("in float16 the activations of DeepSeek and other MLA models can overflow; use --dtype bfloat16")
    if options.dtype != "auto":
        return options.dtype
    if not gpus:
        return "float32"
    return "float16" if "float16" in (config.dtype, config.torch_dtype) and not is_latent else "bfloat16"


def _choose_collectives(options: Options) -> Literal["auto", "nccl", "peer"]:
    """The two kinds round their sums differently, and `auto` times them in CUDA graphs."""
    has_no_choice = options.collectives == "auto" and (options.deterministic or options.no_cuda_graphs)
    return "nccl" if has_no_choice else options.collectives


def _choose_overlap(options: Options, config: ModelConfig, layout: Layout, max_step_tokens: int) -> int:
    """The smallest step to split, or 0. Memory is sized for half of the largest step, so no whole one may be more."""
    if not options.two_batch_overlap:
        if options.overlap_min_tokens:
            raise EngineError("--overlap-min-tokens needs --two-batch-overlap")
        return 0
    if layout.dp == 1 and layout.moe_dispatch != "all-to-all":
        raise EngineError("--two-batch-overlap needs --dp 2 or more, or --moe-dispatch all-to-all")
    if layout.dense_tp == 1 and not config.routed_experts:
        raise EngineError("--two-batch-overlap: with --dense-tp 1 and no experts, no token travels to an MLP")
    tokens = options.overlap_min_tokens or max(1, min(OVERLAP_TOKENS, max_step_tokens // 2))
    if 2 * tokens > max_step_tokens:
        raise EngineError(f"--overlap-min-tokens {tokens} is more than half of --max-step-tokens {max_step_tokens}")
    return tokens


def _http_settings(model: str, options: Options) -> HttpSettings | None:
    if options.http_port is None:
        if options.api_key is not None or options.served_model_name is not None or options.http_host != HTTP_HOST:
            raise EngineError(
                "--http-host, --api-key and --served-model-name apply to HTTP alone, and need --http-port"
            )
        return None
    name, *others = dict.fromkeys(_listed(options.served_model_name) or [model])
    return HttpSettings(
        host=options.http_host,
        port=options.http_port,
        api_key=options.api_key,
        model_name=name,
        other_names=others,
        allow_admin=options.allow_admin,
    )


def _listed(names: str | list[str] | None) -> list[str]:
    return [name for name in ([names] if isinstance(names, str) else names or []) if name]


def fetch(settings: Settings, patterns: list[str]) -> None:
    """More of the model's files, into the folder that has its config."""
    hub = HubOptions(settings.revision, settings.download_dir)
    if find_model(settings.model, patterns, hub) != Path(settings.folder):
        raise EngineError(f"{settings.model} changed while it was downloading; start again")


def check_weights(settings: Settings) -> int:
    """Fetch the weight files and hold their headers against the model. Returns rank 0's bytes."""
    check_fit(settings)
    if settings.load_format != "dummy":
        fetch(settings, WEIGHT_FILES)
    model, checkpoint = assemble(settings, Collectives(settings.layout), torch.device("meta"))
    if checkpoint:
        checkpoint.check(model.weights)
    return sum(copy.target.nbytes for copy in model.weights.copies)


def _choose_layout(options: Options, config: ModelConfig) -> Layout:
    world = options.tp * options.dp
    wants_ep = options.dp > 1 or options.moe_dispatch == "all-to-all" or options.redundant_experts
    layout = Layout(
        tp=options.tp,
        dp=options.dp,
        ep=options.ep or (world if config.routed_experts and wants_ep else 1),
        moe_dispatch=options.moe_dispatch,
        dense_tp=options.dense_tp,
        redundant_experts=options.redundant_experts,
    )
    if problem := config.problem_with(layout):
        if not config.problem_with(Layout(layout.tp, layout.dp, layout.ep)):  # another flag is at fault
            raise EngineError(problem)
        raise EngineError(f"{layout} is impossible: {problem}. These would work: {_working_layouts(config, world)}")
    return layout


def _working_layouts(config: ModelConfig, most_workers: int) -> str:
    """Layouts with as many of `most_workers` workers as the model can use."""
    working = map(config.layouts, range(min(most_workers, config.narrowest_mlp), 0, -1))
    return "; ".join(map(str, next(filter(None, working))[:12]))


def _sizes_up_to(sizes: list[int], limit: int) -> list[int]:
    largest = min(limit, sizes[-1])
    return [size for size in sizes if size < largest] + [largest]
