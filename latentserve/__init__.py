"""A serving runtime for MLA + MoE language models."""

from typing import TYPE_CHECKING, Any

from .async_client import AsyncClient
from .client import Client
from .errors import ContextLengthError, EngineError, RequestError
from .params import SamplingParams
from .protocol import Delta, ExpertLoad, Output, RoutedExperts, Stats

if TYPE_CHECKING:
    from .launch.engine import Engine
    from .launch.weight_sender import WeightSender

__all__ = [
    "AsyncClient",
    "Client",
    "ContextLengthError",
    "Delta",
    "Engine",
    "EngineError",
    "ExpertLoad",
    "Output",
    "RequestError",
    "RoutedExperts",
    "SamplingParams",
    "Stats",
    "WeightSender",
]


def __getattr__(name: str) -> Any:
    if name == "Engine":  # on demand: it imports torch, and the clients must not
        from .launch.engine import Engine

        return Engine
    if name == "WeightSender":
        from .launch.weight_sender import WeightSender

        return WeightSender
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
