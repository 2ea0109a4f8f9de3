"""What a chat template and its model expect, found by reading the template and by trying it."""

import contextlib
import itertools
from functools import cached_property
from typing import Any

from latentserve.errors import RequestError
from latentserve.runtime.tokenizer.text import TextCodec

from .bodies import Json
from .history import Call, Turn
from .markers import (
    CALL_FORMATS,
    DEEPSEEK,
    DEEPSEEK_FENCED,
    DSML,
    DSML_V4,
    GIGACHAT,
    GLM,
    GLM_IN_LINES,
    HERMES,
    THINKING,
    CallFormat,
    Tags,
)
from .turns import CallStyle, template_messages, with_one_system_turn

QUESTION = Turn(role="user", content="?")
BARE_TOOL = {"type": "function", "function": {"name": "probe"}}
WHOLE_TOOL = {"type": "function", "function": {"name": "probe", "description": "", "parameters": {}}}


def _round(*keys: str) -> list[Turn]:
    """A turn with a call for each key, and their results."""
    calls = [Call(f"call_{at}", "probe", f'{{"{key}": 1}}') for at, key in enumerate(keys)]
    results = [Turn(role="tool", content="probe_result", answers=call) for call in calls]
    return [Turn(role="assistant", content="", calls=calls), *results]


class Habits:
    def __init__(self, codec: TextCodec) -> None:
        self._codec = codec

    @cached_property
    def thinking(self) -> Tags | None:
        has = self._codec.template_has, self._codec.has_token
        return next((tags for tags in THINKING if any(each(tags.close) for each in has)), None)

    @cached_property
    def call_format(self) -> CallFormat | None:
        """The template has the first word: a vocabulary may be another model's."""
        has = self._codec.template_has
        if has("<|role_sep|>") and has("function call"):
            return GIGACHAT
        if has(DSML.token):
            # Any source says `tool_calls`, and V4's pieces its tags together. So only a prompt shows its block.
            return DSML_V4 if self._writes_section(DSML_V4) else DSML if has("function_calls") else None
        if has(GLM.call.open) and has("<arg_key>") and has("<arg_value>"):
            return GLM_IN_LINES if has("</arg_key>\n<arg_value>") else GLM
        # Other formats stand between Hermes's tags too, with arguments that are not JSON.
        is_hermes = has('"arguments":') or has('\\"arguments\\":')
        known = [each for each in CALL_FORMATS.values() if not each.elements and (each is not HERMES or is_hermes)]
        tests = itertools.product((has, self._codec.has_token), known)
        found = next((each for test, each in tests if test(each.call.open)), None)
        return DEEPSEEK_FENCED if found is DEEPSEEK and has("```json") else found

    @cached_property
    def call_style(self) -> CallStyle | None:
        """The template's own way to show earlier calls, if it is right. Otherwise we write them."""
        if self._own_style:
            return self._own_style
        return CallStyle(written=True) if self._can_write_calls or not self.call_format else None

    @property
    def _can_write_calls(self) -> bool:
        return self.call_format is not None and not self.call_format.elements

    @cached_property
    def garbles_calls(self) -> bool:
        return self._can_write_calls and self._codec.template_has("tool_calls") and not self._own_style

    @cached_property
    def shows_results(self) -> bool:
        """One that fails on a result says so itself."""
        turns = [QUESTION, Turn(role="assistant", content="!"), Turn(role="tool", content="probe_result", call_id="a")]
        shown = self._shown(turns)
        return shown is None or "probe_result" in shown

    def shows_role(self, role: str) -> bool:
        shown = self._shown([QUESTION, Turn(role=role, content="probe_text")])
        return shown is None or "probe_text" in shown

    @cached_property
    def wants_one_system_turn(self) -> bool:
        """Some show only the first or the last, or fail on one that is not first. DeepSeek's join them too, but at a
        quadratic cost.
        """
        first, later = (Turn(role="system", content=text) for text in ("probe_first", "probe_later"))
        turns = [first, QUESTION, Turn(role="assistant", content="!"), later, QUESTION]
        apart = self._shown(turns) or ""
        joined = self._shown(with_one_system_turn(turns)) or ""
        return later.content in joined and (apart == joined or first.content not in apart or later.content not in apart)

    @cached_property
    def wants_single_user_turns(self) -> bool:
        """It fails on two in a row, as agents send them."""
        return self._shown([QUESTION, QUESTION]) is None and self._shown([QUESTION]) is not None

    @cached_property
    def wants_whole_tools(self) -> bool:
        """It fails on a tool without a description or parameters."""
        return self._shown([QUESTION], tools=[BARE_TOOL]) is None

    @cached_property
    def reads_reasoning(self) -> bool:
        return any(map(self._codec.template_has, ("reasoning_content", ".reasoning", "'reasoning'", '"reasoning"')))

    @cached_property
    def reads_tools_of_messages(self) -> bool:
        return any(map(self._codec.template_has, (".tools", "'tools'", '"tools"')))

    @cached_property
    def _own_style(self) -> CallStyle | None:
        """The first in which two rounds show their arguments, not escaped a second time, between paired markers."""
        for decoded, alone in itertools.product((False, True), repeat=2):
            style = CallStyle(decoded=decoded, alone=alone)
            shown = self._shown([QUESTION, *_round("probe_one"), *_round("probe_two")], style) or ""
            if "probe_one" in shown and "probe_two" in shown and 'probe_one\\"' not in shown and self._is_paired(shown):
                both = self._shown([QUESTION, *_round("probe_one", "probe_two")], style) or ""
                return style._replace(single="probe_two" not in both, counts_each_turn=shown.count("probe:0<") == 2)
        return None

    def _writes_section(self, calls: CallFormat) -> bool:
        """For an earlier call, or in its words on tools. `call_format` is not known yet."""
        assert calls.section
        for decoded in (True, False):
            messages = template_messages([QUESTION, *_round("probe_one")], CallStyle(decoded=decoded), calls)
            with contextlib.suppress(RequestError):
                if calls.section.open in self._codec.render_chat(messages, {"tools": [WHOLE_TOOL]}):
                    return True
        return False

    def _is_paired(self, two_rounds: str) -> bool:
        calls = self.call_format
        return not calls or all(two_rounds.count(marker) >= 2 for marker in calls.section or ())

    def _shown(self, turns: list[Turn], style: CallStyle = CallStyle(), **variables: Any) -> str | None:  # noqa: B008
        messages: list[Json] = template_messages(turns, style, self.call_format)
        try:
            return self._codec.render_chat(messages, variables)
        except RequestError:
            return None
