"""Other spellings of a checkpoint's tensors, as views under the names that the families use.

A multimodal wrapper puts a prefix before its text model. A trainer or transformers may stack a layer's experts:
`experts.gate_up_proj` is [experts, gate | up, ...], `experts.down_proj` is [experts, ...], and so are their scales.
DeepSeek-V4 and the hybrids are published under names that transformers' modules do not have. The families follow those.
"""

import re
from collections.abc import Iterator, Mapping

from latentserve.errors import EngineError

from .schemes import TensorHeader

WRAPPED = re.compile(r"(?:model\.)?language_model\.(?:model\.)*(?:(?P<head>lm_head\.)|(?P<blocks>blocks\.))?")
STACKED = re.compile(r"(?P<experts>.*\.experts)\.(?P<matrix>gate_up|down)_proj(?:[._](?P<part>\w+))?")
PARTS = {None: "weight", "scale_inv": "weight_scale_inv"}  # of a stack, where a lone matrix calls them otherwise
# GraniteMoe's stacks are published as they are held, and transformers' modules only call them otherwise.
RENAMED = {
    "block_sparse_moe.experts.gate_up_proj": "block_sparse_moe.input_linear.weight",
    "block_sparse_moe.experts.down_proj": "block_sparse_moe.output_linear.weight",
    "block_sparse_moe.router.weight": "block_sparse_moe.router.layer.weight",
}
# DeepSeek-V4's and the hybrids' (pattern, replacement), in the order in which they apply.
RESPELLED = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^(model\.)?embed\.", "model.embed_tokens."),
        (r"^(model\.)?head\.", "lm_head."),
        (r"^(?=layers\.\d|norm\.|hc_head)", "model."),
        (r"\.hc_head_", ".hc_head.hc_"),
        (r"\.hc_(attn|ffn)_", r".\1_hc."),
        (r"\.forget_gate\.", "."),
        (r"\.block_sparse_moe\.(?=gate|up_proj|down_proj|shared_experts|experts\.\d)", ".mlp."),
    )
]
V4_BLOCK = re.compile(r"((?:model\.layers|mtp)\.\d+)\.((?:attn|ffn)(?:_norm)?\..*)")
V4_PARTS = {
    "attn": "self_attn",
    "ffn": "mlp",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "wq_a": "q_a_proj",
    "q_norm": "q_a_norm",
    "wq_b": "q_b_proj",
    "wkv": "kv_proj",
    "norm": "kv_norm",
    "wo_a": "o_a_proj",
    "wo_b": "o_b_proj",
    "attn_sink": "sinks",
    "wgate": "gate_proj",
    "ape": "position_bias",
    "indexer": "compressor.indexer",
    "weights_proj": "scorer.weights_proj",
    "bias": "e_score_correction_bias",
}
USUAL_EXPERT = re.compile(r"model\.layers\.\d+\.mlp\.experts\.\d+\.\w+_proj")  # nearly all of a checkpoint's names
NUMBERED = re.compile(r"(?P<mlp>\.mlp\.(?:experts\.\d+|shared_experts))\.(?P<matrix>w[123])\.")
MATRICES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


def _as_in_transformers(name: str) -> str:
    if USUAL_EXPERT.match(name):
        return name
    for pattern, replacement in RESPELLED:
        name = pattern.sub(replacement, name)
    if block := V4_BLOCK.fullmatch(name):
        parts = block[2].replace("indexer.compressor", "indexer").replace("compressor.indexer", "indexer").split(".")
        name = ".".join([block[1], *(V4_PARTS.get(part, part) for part in parts)]).replace("scorer.scorer", "scorer")
    return NUMBERED.sub(lambda found: f"{found['mlp']}.{MATRICES[found['matrix']]}.", name)


def usual_name(name: str) -> str:
    name = _as_in_transformers(name)
    for end, published in RENAMED.items():
        if name.endswith(end):
            name = name.removesuffix(end) + published
    if wrapped := WRAPPED.match(name):
        start = wrapped["head"] or ("model.layers." if wrapped["blocks"] else "model.")
        name = start + name[wrapped.end() :]
    return name.removesuffix("activation_scale") + "input_scale" if name.endswith("activation_scale") else name


def wrapped_names(name: str) -> tuple[str, ...]:
    """How a wrapper's config may call a module of its text model."""
    return name, f"language_model.{name}", f"model.language_model.{name.removeprefix('model.')}"


def by_usual_names(stored: Mapping[str, TensorHeader]) -> dict[str, TensorHeader]:
    """A header that is a view says which tensor it is of, and which part."""
    headers: dict[str, TensorHeader] = {}
    for name, header in _views(stored):
        if (other := headers.setdefault(name, header)) is not header:
            raise EngineError(
                f"{name} is stored twice: as {other.stored or name} ({other.file}) "
                f"and as {header.stored or name} ({header.file})"
            )
    return headers


def _views(stored: Mapping[str, TensorHeader]) -> Iterator[tuple[str, TensorHeader]]:
    stacks: dict[tuple[str, str], dict[str, TensorHeader]] = {}
    for name, header in stored.items():
        usual = usual_name(name)
        if stack := STACKED.fullmatch(usual):
            parts = stacks.setdefault((stack["experts"], stack["matrix"]), {})
            parts[PARTS.get(stack["part"], stack["part"])] = header._replace(stored=name)
        elif usual.endswith(".self_attn.conv1d.weight") and header.shape:  # transformers fuses KDA's three
            third = header.shape[0] // 3
            for at, part in enumerate("qkv"):
                rows = slice(at * third, (at + 1) * third)
                view = header._replace(shape=(third, *header.shape[1:]), stored=name, part=(rows,))
                yield usual.replace(".conv1d.", f".{part}_conv1d."), view
        else:
            yield usual, header if usual == name else header._replace(stored=name)
    for (prefix, matrix), parts in stacks.items():
        values = parts.get("weight", max(parts.values(), key=lambda header: len(header.shape)))
        count = values.shape[:1] or (1,)
        for part, header in parts.items():
            if matrix == "gate_up" and _meet_inside_a_block(values.shape, header.shape):
                raise EngineError(f"{header.file}: in {header.stored}, gate and up meet inside a block of scales")
            for expert in range(count[0]):
                own = header._replace(shape=header.shape[1:], part=(expert,)) if header.shape[:1] == count else header
                for name, view in _halves(own) if matrix == "gate_up" else (("down", own),):
                    yield f"{prefix}.{expert}.{name}_proj.{part}", view


def _halves(header: TensorHeader) -> Iterator[tuple[str, TensorHeader]]:
    """What has no two halves, such as a lone scale, serves gate and up alike."""
    half, odd = divmod(header.shape[0], 2) if header.shape else (0, 1)
    for at, name in enumerate(("gate", "up")):
        index = (*header.part, slice(at * half, (at + 1) * half))
        yield name, header if odd else header._replace(shape=(half, *header.shape[1:]), part=index)


def _meet_inside_a_block(values: tuple[int, ...], scales: tuple[int, ...]) -> bool:
    """Blocks are a power of two high, so whole ones divide the rows by that."""
    if len(values) != 3 or len(scales) != 3 or scales[1:] in ((1, 1), (2, 1)) or scales[1] >= values[1]:
        return False
    height, rest = divmod(values[1], scales[1])
    return bool(rest or height & (height - 1) or scales[1] % 2)
