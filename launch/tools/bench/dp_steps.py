"""What DeepSeek-V3's steps at --dp 8 look like under 512 open requests: their padding, and their forms."""

from typing import NamedTuple

import msgspec

from latentserve.parallel.layout import Layout
from latentserve.runtime.messages import DecodeGraph, Eager
from latentserve.runtime.settings import Settings
from latentserve.runtime.step_forms import packed_tokens

from .stand_ins import BusyScheduler, RequestMix

TRAFFIC = {
    "1k": RequestMix(prompt=(512, 1536), answer=(512, 1536), requests=512),
    "4k": RequestMix(prompt=(2048, 6144), answer=(250, 750), requests=512),
    "prefix": RequestMix(prompt=(100, 500), answer=(100, 500), shared_prefix=2048, requests=512),
}


class StepCounts(NamedTuple):
    live_share: float  # of the tokens that the MLPs are sized for, in steps with prefill
    eager_share: float  # of all steps


def count_steps(settings: Settings, traffic: RequestMix, steps: int) -> StepCounts:
    """After as many steps as the longest answer has tokens, when arrivals are steady."""
    node = msgspec.structs.replace(
        settings, layout=Layout(dp=8, ep=8), max_running=512, max_step_tokens=2048, max_model_len=8192
    )
    scheduler = BusyScheduler(node, traffic)
    scheduler.step_ms(traffic.answer[1])
    headers = scheduler.headers(steps)
    prefills = [header for header in headers if not isinstance(header.form, DecodeGraph)]
    sized_for = sum(packed_tokens(sum(each.live)) if each.packed else 8 * each.num_tokens for each in prefills)
    return StepCounts(
        live_share=sum(sum(header.live) for header in prefills) / sized_for,
        eager_share=sum(isinstance(header.form, Eager) for header in headers) / len(headers),
    )
