"""Whether two configs describe one model. transformers saves a config with its defaults filled in, and respelled."""

from typing import Any

import msgspec

from ..config import ModelConfig

# The tensors' shapes settle these, or only one value is served, or the running model does not depend on them.
UNCOMPARED = {"dtype", "torch_dtype", "head_dim", "num_key_value_heads", "ffn_act_fn", "num_nextn_predict_layers"}


def first_difference(running: ModelConfig, other: ModelConfig) -> str | None:
    """A setting under which the same weights give other logits."""
    old, new = _settings(running), _settings(other)
    return next(
        (name for name in old if name not in UNCOMPARED and (old[name] or None) != (new.get(name) or None)), None
    )


def _settings(config: ModelConfig) -> dict[str, Any]:
    rope = config.rope
    scaling = msgspec.structs.replace(
        rope,
        rope_type=rope.kind,
        type=None,
        rope_theta=None,
        original_max_position_embeddings=rope.original_max_position_embeddings or config.max_position_embeddings,
    )
    return _flat(config, {"rope_parameters", "rope_scaling"}) | {
        "rope_theta": rope.rope_theta or config.rope_theta,
        "rope_scaling": None if rope.kind == "default" else scaling,
    }


def _flat(settings: msgspec.Struct, without: set[str]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in msgspec.structs.asdict(settings).items():
        if name not in without:
            flat |= _flat(value, without) if isinstance(value, msgspec.Struct) else {name: value}
    return flat
