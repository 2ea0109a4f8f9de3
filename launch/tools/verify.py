"""`latentserve verify`: a layout's logprobs against a reference's, for the same tokens."""

import dataclasses
import json
import math
import re
import sys
import tempfile
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from safetensors.torch import save_file

from latentserve.errors import EngineError
from latentserve.launch.engine import Engine
from latentserve.launch.options import checked_options
from latentserve.launch.preflight import check_weights, resolve_settings
from latentserve.models.families.registry import read_config
from latentserve.models.families.wrappers import OTHER_MODALITIES
from latentserve.models.layers.mla import LatentConfig
from latentserve.models.loading.checkpoint import INDEX, Checkpoint
from latentserve.models.loading.files import DEFAULT_HUB, WEIGHT_FILES, HubOptions, find_model, read_json
from latentserve.models.loading.quantization import MODELOPT_FILE, read_quantization
from latentserve.parallel.layout import Layout
from latentserve.params import SamplingParams

# From a few tokens to more than one chunk, in odd lengths, and enough of them for every replica to have work.
PROMPT_LENGTHS = (5, 23, 67, 150, 301, 601)
PROMPTS_PER_REPLICA = 2
NEW_TOKENS = 24
LAYER = re.compile(r"(?:^|\.)(?:layers|blocks)\.(\d+)\.")
LEFT_OUT = "left-out.safetensors"
# The options that the reference runs without.
UNDER_TEST = {field.name for field in dataclasses.fields(Layout) if field.name != "rank"} | {"draft_tokens"}


class Tolerance(NamedTuple):
    largest: float
    mean: float


# Coarser numbers send a few tokens to other experts, which moves those as far as a fault would, and the mean little.
FLOAT32 = Tolerance(largest=1e-3, mean=1e-3)
SIXTEEN_BITS = Tolerance(largest=math.inf, mean=0.25)
QUANTIZED = Tolerance(largest=math.inf, mean=0.75)


class Scored(NamedTuple):
    tokens: list[int]  # the prompt, and what the layout generated
    prompt_length: int
    logprobs: list[float]  # of each token after the first


def verify(args: Namespace, options: dict[str, Any]) -> None:
    with ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="latentserve-")))
        if args.layers and options.get("draft_tokens"):
            raise EngineError("--layers cuts the MTP layer off, so it does not go with --draft-tokens")
        checked = checked_options(options)
        if checked.hf_overrides and args.reference == "transformers":
            raise EngineError("--reference transformers reads config.json as it is, so it takes no --hf-overrides")
        model = str(cut_model(args.model, args.layers, scratch / "cut", checked.hub)) if args.layers else args.model
        settings = resolve_settings(model, checked, scratch)
        folder = Path(settings.folder)
        check_weights(settings)
        stored_quantized = read_quantization(folder, Checkpoint(folder).headers, False, torch.device("meta")).is_stored
        if args.reference == "transformers" and stored_quantized:
            raise EngineError("--reference transformers needs an unquantised checkpoint; use --reference one-rank")
        quantized = stored_quantized or settings.quantize or settings.fp8_cache
        usual = QUANTIZED if quantized else FLOAT32 if settings.dtype == "float32" else SIXTEEN_BITS
        limits = Tolerance(args.tolerance or usual.largest, args.mean_tolerance or usual.mean)

        sequences = _run_layout(model, options)
        if args.reference == "transformers":
            reference = _score_with_transformers(folder, sequences)
        else:
            reference = _score_on_one_rank(model, options, sequences)
    layout = f"tp {settings.layout.tp} x dp {settings.layout.dp}, ep {settings.layout.ep}"
    _judge(f"{layout} in {settings.dtype} against {args.reference}", sequences, reference, limits)


def cut_model(model: str, layers: int, cut: Path, hub: HubOptions = DEFAULT_HUB) -> Path:
    """Makes `cut` the model's first layers: a config, an index and links. Only their shards are downloaded."""
    folder = find_model(model, ["config.json", MODELOPT_FILE, INDEX], hub)
    _, config = read_config(folder)
    if layers > config.num_hidden_layers:
        raise EngineError(f"--layers {layers} is more than the model's {config.num_hidden_layers}")
    if layers <= getattr(config, "first_k_dense_replace", 0):
        print(f"note: the first {layers} layers have no experts, so this does not check those", file=sys.stderr)
    files = read_json(folder / INDEX).get("weight_map") or {
        name: header.file for name, header in Checkpoint(find_model(model, WEIGHT_FILES, hub)).stored_headers.items()
    }
    kept = {name: file for name, file in files.items() if not (found := LAYER.search(name)) or int(found[1]) < layers}
    shards = sorted(set(kept.values()))
    folder = find_model(model, shards, hub)
    for shard in shards:
        (cut / shard).parent.mkdir(parents=True, exist_ok=True)
        (cut / shard).symlink_to(folder / shard)
    # A shard can hold later layers too. The index says that those are elsewhere, in a file that is empty.
    save_file({}, cut / LEFT_OUT, {"format": "pt"})
    (cut / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": dict.fromkeys(files, LEFT_OUT) | kept}))
    spelling = next(each.encode_name for each in msgspec.structs.fields(config) if each.name == "num_hidden_layers")
    whole = read_json(folder / "config.json")
    stated = whole.get("text_config") or whole
    stated.pop("num_hidden_layers", None)
    stated |= {
        name: each[:layers] for name, each in stated.items() if name.endswith("layer_types") and isinstance(each, list)
    }
    stated[spelling] = layers
    hybrid = stated.get("linear_attn_config") or {}
    for kind in hybrid.keys() & {"kda_layers", "full_attn_layers"}:  # Kimi's count from 1
        hybrid[kind] = [number for number in hybrid[kind] if number <= layers]
    (cut / "config.json").write_text(json.dumps(whole))
    if (folder / MODELOPT_FILE).exists():
        (cut / MODELOPT_FILE).symlink_to(folder / MODELOPT_FILE)
    return cut


def _run_layout(model: str, options: dict[str, Any]) -> list[Scored]:
    """Random tokens reach every expert and every slice of the vocabulary, and sampling keeps the answers varied."""
    with Engine(model, **options) as engine:
        stats = engine.stats()
        rng = np.random.default_rng(0)
        new_tokens = min(NEW_TOKENS, stats.max_model_len // 2)
        rounds = -(-PROMPTS_PER_REPLICA * len(stats.replicas) // len(PROMPT_LENGTHS))
        lengths = [min(length, stats.max_model_len - new_tokens) for length in PROMPT_LENGTHS * rounds]
        prompts = [rng.integers(stats.vocab_size, size=length).tolist() for length in lengths]
        params = [
            SamplingParams(max_tokens=new_tokens, ignore_eos=True, seed=seed, logprobs=0, prompt_logprobs=0)
            for seed in range(len(prompts))
        ]
        outputs = engine.generate_batch(prompts, params)
    return [
        Scored(prompt + output.token_ids, len(prompt), (output.prompt_logprobs or []) + (output.logprobs or []))
        for prompt, output in zip(prompts, outputs, strict=True)
    ]


def _score_on_one_rank(model: str, options: dict[str, Any], sequences: list[Scored]) -> list[list[float]]:
    plain = {name: value for name, value in options.items() if name not in UNDER_TEST} | {"no_cuda_graphs": True}
    try:
        engine = Engine(model, **plain)
    except EngineError as error:
        raise EngineError(f"the reference did not start (--layers N makes it smaller): {error}") from None
    with engine:
        scoring = SamplingParams(max_tokens=0, prompt_logprobs=0)
        return [engine.generate(each.tokens, scoring).prompt_logprobs or [] for each in sequences]


@torch.no_grad()
def _score_with_transformers(folder: Path, sequences: list[Scored]) -> list[list[float]]:
    """In float32 on the CPU."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, Mistral4ForCausalLM, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if config.model_type == "dbrx":  # transformers ignores the nested theta
            config.rope_parameters["rope_theta"] = read_config(folder)[1].rope_theta
        text = config.get_text_config()
        maker: Any = AutoModelForCausalLM if text is config else AutoModelForImageTextToText
        if text.model_type == "mistral4":  # transformers would scale the softmax by YaRN's mscale
            text.rope_parameters |= {"mscale_all_dim": 0.0, "attention_factor": 1.0}
            maker = Mistral4ForCausalLM if text is config else maker
        model, loaded = maker.from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            experts_implementation="eager",
            trust_remote_code=False,
            output_loading_info=True,
        )
        if missing := [name for name in loaded["missing_keys"] if not re.fullmatch(OTHER_MODALITIES, name)]:
            raise ValueError(f"it finds no {min(missing)}")  # it would run with random weights in their place
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise EngineError(f"transformers cannot load this model; use --reference one-rank: {reason}") from None
    if isinstance(ours := read_config(folder)[1], LatentConfig):  # transformers takes 1e-6 in every family
        for name, module in model.named_modules():
            if name.endswith("_a_layernorm"):
                module.variance_epsilon = ours.latent_norm_eps
    batches = (torch.tensor([each.tokens]) for each in sequences)
    scored = ((model(ids, use_cache=False).logits[0, :-1].log_softmax(1), ids[0, 1:, None]) for ids in batches)
    return [logprobs.gather(1, targets)[:, 0].tolist() for logprobs, targets in scored]


def _judge(title: str, sequences: list[Scored], reference: list[list[float]], limits: Tolerance) -> None:
    gaps = [np.abs(np.subtract(each.logprobs, theirs)) for each, theirs in zip(sequences, reference, strict=True)]
    parts = [np.split(gap, [each.prompt_length - 1]) for gap, each in zip(gaps, sequences, strict=True)]
    print(f"{title}\n{'logprob difference':<20}{'tokens':>8}{'largest':>11}{'mean':>11}")
    excesses = []
    for name, pieces in zip(("prompts", "generated"), zip(*parts, strict=True), strict=True):
        values = np.concatenate(pieces)
        print(f"{name:<20}{len(values):>8,}{values.max():>11.3g}{values.mean():>11.3g}")
        for kind, value, limit in zip(Tolerance._fields, (values.max(), values.mean()), limits, strict=True):
            if not value <= limit:  # NaN too
                excesses.append(f"the {kind} difference ({name}) is {value:.3g}, and the tolerance is {limit:g}")
    print(f"{'tolerance':<28}{limits.largest:>11.3g}{limits.mean:>11.3g}", flush=True)
    if excesses:
        raise EngineError(f"the layout does not agree with the reference: {excesses[0]}")
    print("The layout agrees with the reference.")
    if limits.largest == math.inf:
        print("Rounding hides small faults. --dtype float32 finds those in an unquantised model.")
