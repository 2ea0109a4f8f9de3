"""Multimodal models, served as text: the config of the text model inside, and the tensors around it."""

from dataclasses import replace
from typing import Any

from ..family import Family

# (architecture, model_type)
WRAPPERS = (
    ("KimiK25ForConditionalGeneration", "kimi_k25"),
    ("Mistral3ForConditionalGeneration", "mistral3"),
    ("Glm5NextForConditionalGeneration", "glm5_next"),
)
OTHER_MODALITIES = r"(model\.)?(vision_tower|visual|mm_projector|multi_modal_projector)\..*"


def text_config(wrapper: dict[str, Any]) -> dict[str, Any]:
    """The wrapper holds the head, so it says whether that is tied. Its type holds unless the text model has one."""
    text = wrapper["text_config"]
    types = {key: wrapper.get(key) for key in ("dtype", "torch_dtype") if not text.get(key)}
    return text | types | {key: wrapper[key] for key in ("tie_word_embeddings",) if key in wrapper}


def wrapped(family: Family) -> Family:
    """`loading/names.py` takes the wrapper's prefix off the text model's tensors."""
    return replace(family, ignored=lambda config: [OTHER_MODALITIES, *family.ignored(config)])
