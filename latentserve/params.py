"""How a request is sampled."""

from typing import Any, Literal

import msgspec


class SamplingParams(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """The server checks every field. They apply in this order: repetition, frequency and presence
    penalties, bias, the mask, temperature, top-k, top-p, min-p. By default, logprobs come before all of these.
    """

    max_tokens: int | None = None  # None: until the context is full; 0: only score the prompt
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 or -1: all tokens
    min_p: float = 0.0
    seed: int | None = None
    n: int = 1
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    min_tokens: int = 0
    frequency_penalty: float = 0.0  # on generated tokens, times their count
    presence_penalty: float = 0.0  # on generated tokens, once
    repetition_penalty: float = 1.0  # on prompt and generated tokens
    logit_bias: dict[int, float] | None = None
    logprobs: int | None = None  # 0: of each generated token; N: and of the N best at its position
    prompt_logprobs: int | None = None  # the same for the prompt
    logprobs_after: Literal["temperature", "filters"] | None = None  # of generated tokens; filters end with min-p
    routed_experts: bool = False  # each token's experts, from an engine with --return-routed-experts
    priority: int = 0  # lower is more urgent
    cache_salt: str | None = None  # only requests with the same salt share cached prefixes
    allowed_token_ids: list[int] | None = None  # no other token is sampled
    bad_words: list[str] | None = None  # the token that would complete one is not sampled
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False  # and the stop token's text
    truncate_prompt_tokens: int | None = None  # keep the prompt's last so many; -1: as many as leave room to answer
    thinking_token_budget: int | None = None  # of a chat: after so many tokens of thinking, its closing tag is forced
    # Structured output: one of these at most.
    json_schema: dict[str, Any] | str | None = None  # the output is JSON that fits this schema
    regex: str | None = None  # the whole output matches this, or
    grammar: str | None = None  # this grammar, in llguidance's form of Lark
