"""SGLang's /generate, as RL frameworks use it: token ids in and out, and what an aborted request had so far."""

import uuid
from typing import Annotated, Literal

import msgspec
import numpy as np

from latentserve.errors import RequestError
from latentserve.params import SamplingParams
from latentserve.protocol import Delta, RoutedExperts, TopLogprobs
from latentserve.runtime.chat.bodies import Body, CompletionBody, Json, convert
from latentserve.runtime.chat.model import ChatModel, Job
from latentserve.runtime.http.delivery import Order
from latentserve.runtime.http.errors import ApiError
from latentserve.runtime.settings import RoutingShape
from latentserve.runtime.tokenizer.validation import check_routed_experts

DEFAULT_TOKENS = 128  # SGLang's
RENAMED = {  # of `sampling_params`; the rest are named as in a completion
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "no_stop_trim": "include_stop_str_in_output",
    "sampling_seed": "seed",
}
SAME = {
    *("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty", "n"),
    *("stop", "stop_token_ids", "ignore_eos", "skip_special_tokens", "logit_bias", "json_schema", "regex", "ebnf"),
    *("stop_regex", "custom_params", "stream_interval"),
}


class GenerateBody(Body, kw_only=True):
    input_ids: list[int | list[int]] | None = None
    text: str | list[str] | None = None
    sampling_params: Json = {}
    rid: Annotated[str, msgspec.Meta(min_length=1, max_length=256)] | None = None
    return_logprob: bool = False
    logprob_start_len: int = -1  # the first prompt token to score; -1: none
    top_logprobs_num: int = 0
    return_routed_experts: bool = False
    routed_experts_start_len: Annotated[int, msgspec.Meta(ge=0, le=2**31)] = 0  # the first token to return them for
    priority: int | None = None
    cache_salt: str | None = None
    stream: Literal[False] = False
    return_text_in_logprobs: Literal[False] = False


def order_generate(routing: RoutingShape | None, model: ChatModel, body: GenerateBody, _: str) -> Order:
    if (body.input_ids is None) == (body.text is None):
        raise RequestError("give either this or text", field="input_ids")
    given = {name: value for name, value in body.sampling_params.items() if value is not None}
    given["max_new_tokens"] = body.sampling_params.get("max_new_tokens", DEFAULT_TOKENS)  # null: no limit
    given.pop("spaces_between_special_tokens", None)  # none are ever added
    if unknown := sorted(given.keys() - SAME - RENAMED.keys() - set(model.ignored)):
        raise RequestError("is not supported", field=f"sampling_params.{unknown[0]:.100}")
    prompt = body.text if body.input_ids is None else body.input_ids
    fields = {RENAMED.get(name, name): value for name, value in given.items()}
    fields |= {"prompt": prompt, "priority": body.priority, "cache_salt": body.cache_salt}
    if body.return_logprob:
        fields["logprobs"] = body.top_logprobs_num
        fields["prompt_logprobs"] = body.top_logprobs_num if body.logprob_start_len >= 0 else None
    names = {RENAMED.get(name, name): f"sampling_params.{name}" for name in (*SAME, *RENAMED)}
    names["prompt"] = "text" if body.input_ids is None else "input_ids"
    names["logprobs"] = names["prompt_logprobs"] = "top_logprobs_num"
    names["routed_experts"] = "return_routed_experts"

    def rename(error: RequestError) -> RequestError:
        return error.reworded(field=names.get(error.field or ""))

    # Without the checkpoint's sampling defaults, which a trainer would know nothing of.
    base = SamplingParams(logprobs_after="temperature", routed_experts=body.return_routed_experts)
    try:
        jobs = model.prepare_completion(convert(fields, CompletionBody, model.ignored), base)
        if body.return_routed_experts:
            check_routed_experts(routing, sum(len(job.prompt) * job.params.n for job in jobs))
    except RequestError as error:
        raise rename(error) from None
    is_batch = isinstance(prompt, list) and not isinstance(prompt[0], int)
    rid = body.rid or uuid.uuid4().hex
    writer = _Writer(body, jobs, rid, routing, is_list=is_batch or jobs[0].params.n > 1)
    return Order(jobs=jobs, writer=writer, stream=False, rename=rename, abort_id=rid)


def _triples(logprobs: list[float] | list[float | None], ids: list[int]) -> list[tuple[float | None, int, None]]:
    return [(logprob, token, None) for logprob, token in zip(logprobs, ids, strict=False)]


def _best(top: list[TopLogprobs] | None) -> list[object]:
    return [_triples(list(each.values()), list(each)) for each in top or ()]


def _of_all_layers(routed: RoutedExperts, routing: RoutingShape, start: int) -> bytes:
    """SGLang's form: int32, with zeros for the dense layers. JSON has bytes in base64."""
    chosen = np.asarray(routed)[start:]
    table = np.zeros((len(chosen), routing.all_layers, routing.top_k), np.int32)
    table[:, routing.moe_layers] = chosen
    return table.tobytes()


class _Writer:
    def __init__(
        self, body: GenerateBody, jobs: list[Job], rid: str, routing: RoutingShape | None, is_list: bool
    ) -> None:
        self._routing = routing
        self._body = body
        self._jobs = jobs
        self._rid = rid
        self._is_list = is_list

    def whole(self, deltas: list[Delta]) -> Json | list[Json]:
        ordered = sorted(deltas, key=lambda delta: delta.index)
        samples = [{"text": each.text, "output_ids": each.token_ids, "meta_info": self._meta(each)} for each in ordered]
        return samples if self._is_list else samples[0]

    def events(self, deltas: list[Delta]) -> bytes:
        raise NotImplementedError("its order is never a stream")

    def last(self, error: ApiError | None) -> bytes:
        raise NotImplementedError("its order is never a stream")

    def _meta(self, delta: Delta) -> Json:
        prompt = self._jobs[delta.index // self._jobs[0].params.n].prompt
        count = len(delta.token_ids)
        reason: Json = {"type": delta.finish_reason}
        if delta.finish_reason == "stop":
            reason["matched"] = delta.token_ids[-1] if delta.stop_reason is None else delta.stop_reason
        else:
            reason |= {"length": count} if delta.finish_reason == "length" else {"message": "Aborted"}
        meta: Json = {
            "id": self._rid,
            "finish_reason": reason,
            "prompt_tokens": len(prompt),
            "completion_tokens": count,
            "cached_tokens": delta.cached_tokens,
        }
        if versions := dict(delta.weight_versions):
            spans = zip(versions.items(), [*versions, count][1:], strict=True)
            meta["weight_versions"] = [{"version": name, "start": start, "end": end} for (start, name), end in spans]
            meta["weight_version"] = versions[max(versions)]
        if self._routing and (routed := delta.routed_experts):
            meta["routed_experts"] = _of_all_layers(routed, self._routing, self._body.routed_experts_start_len)
        if self._body.return_logprob:
            scored = slice(self._body.logprob_start_len, None) if delta.prompt_logprobs is not None else slice(0)
            meta["input_token_logprobs"] = _triples([None, *(delta.prompt_logprobs or ())], prompt)[scored]
            meta["output_token_logprobs"] = _triples(delta.logprobs or [], delta.token_ids)
            if self._body.top_logprobs_num:
                meta["input_top_logprobs"] = [None, *_best(delta.prompt_top_logprobs)][scored]
                meta["output_top_logprobs"] = _best(delta.top_logprobs)
        return meta
