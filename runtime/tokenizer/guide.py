"""Which tokens a sample may take next: by its phase, its grammar and its lists of tokens and words.

A grammar, the allowed tokens and the stop tokens concern the answer, so they begin after the thinking.
"""

import codecs
from collections import defaultdict
from functools import cached_property

from llguidance import LLMatcher

from latentserve.errors import RequestError
from latentserve.params import SamplingParams
from latentserve.runtime.chat.form import AnswerForm
from latentserve.runtime.chat.markers import CALL_FORMATS

from .grammars import Grammar
from .phases import Phases
from .vocabulary import Mask, Vocabulary, allows

GAP_TOKENS = 2  # of white space, which a model may write between its thinking and a prescribed answer
WHITE_SPACE = b" \t\r\n"
LONGEST_MARKER = 64  # bytes


class BadWords:
    """A word's last token is barred once the others are there. A sequence is a string, with a character a token."""

    def __init__(self, words: list[str], vocabulary: Vocabulary) -> None:
        self._barred: defaultdict[str, list[int]] = defaultdict(list)  # by what precedes
        for word in {space + each.lstrip() for each in words for space in ("", " ")} - {"", " "}:
            ids = vocabulary.codec.encode(word, add_special_tokens=False)
            if ids and max(ids) < vocabulary.size:
                self._barred["".join(map(chr, ids[:-1]))].append(ids[-1])
        self.always = self._barred.pop("", [])
        self._lengths = sorted(set(map(len, self._barred)))
        self.longest = max(self._lengths, default=0)

    def barred_after(self, recent: str) -> list[int]:
        ends = (recent[-length:] for length in self._lengths if length <= len(recent))
        return [token for end in ends for token in self._barred.get(end, ())]


class Rules:
    """What a request's samples share. Making it takes time in proportion to the vocabulary, so it is for a thread."""

    def __init__(
        self, params: SamplingParams, form: AnswerForm | None, grammar: Grammar | None, vocabulary: Vocabulary
    ) -> None:
        self.vocabulary = vocabulary
        self.grammar = grammar
        self.mask_overrun = 0.0  # seconds that its masks have taken beyond their allowance; `MaskMaker` keeps it
        self.form = form if form and form.thinking else None
        self.min_tokens = params.min_tokens
        self.budget = params.thinking_token_budget
        self.bad_words = BadWords(params.bad_words or [], vocabulary)
        self.field = "allowed_token_ids" if params.allowed_token_ids else "bad_words"  # to blame if nothing is left

        eos = vocabulary.mask_of(() if params.ignore_eos else vocabulary.eos_ids)
        self.stopping = eos | vocabulary.mask_of(params.stop_token_ids or ()) if params.min_tokens else None
        self.thinking = self.answering = vocabulary.everything
        if self.bad_words.always:
            self.thinking = self.answering = vocabulary.everything & ~vocabulary.mask_of(self.bad_words.always)
        if params.allowed_token_ids is not None:
            self.answering = self.answering & vocabulary.mask_of(params.allowed_token_ids)
        self.opening: list[int] = []
        self.overruns: dict[bytes, list[Mask]] = {}  # by marker, see `Vocabulary.completing`
        if self.form and self.form.thinking and (grammar or params.allowed_token_ids):
            self.thinking = self.thinking & ~eos
            self.gap = vocabulary.white_space & self.answering
            self.opening = [] if self.form.opened else vocabulary.spell(self.form.thinking.open.encode())
            self._bar_overruns(self.form.thinking.close.encode())

    def _bar_overruns(self, close: bytes) -> None:
        """The token that ends the thinking may not begin the answer, which it would do unchecked."""
        assert self.form
        vocabulary = self.vocabulary
        self.overruns[close] = vocabulary.completing(close, WHITE_SPACE)
        calls = CALL_FORMATS.get(self.form.calls or "")
        if calls and calls.section and calls.ends_thinking:
            marker = calls.section.open.encode()
            fits = self.grammar is None or self.grammar.start.deep_copy().consume_tokens(vocabulary.spell(marker))
            self.overruns[marker] = vocabulary.completing(marker, b"" if fits else None)


def needs_rules(params: SamplingParams, form: AnswerForm | None) -> bool:
    """Apart from a grammar. Masks take a round trip for each token, so they are used only where they can matter."""
    if params.allowed_token_ids is not None or params.bad_words:
        return True
    budget = params.thinking_token_budget
    may_run_out = budget is not None and budget < (params.max_tokens or 0)
    return bool(form and form.thinking and (may_run_out or (params.min_tokens and params.stop_token_ids)))


class Guide:
    """One sample's place in its rules. After `advance`, its matcher takes the `unmatched` tokens, if there are any,
    and the matcher's mask goes to `mask`.
    """

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.generated = 0
        self.unmatched: list[int] = []
        # A matcher grows with its tokens. `Scale` keeps these.
        self.matcher_bytes = rules.grammar.copy_size if rules.grammar else 0
        self.mask_seconds = 0.0  # of CPU time, for the last one
        self.seconds_to_weighing = 0.0
        self._undecoded = b""  # the start of a character
        self._tail = b""  # of the text
        self._recent = ""  # tokens, for the bad words
        self._thought = 0  # tokens between the tags
        self._forced: list[int] = []
        self._gap = 0  # tokens of white space that may still come before the answer

    @cached_property
    def matcher(self) -> LLMatcher:
        assert self.rules.grammar
        return self.rules.grammar.start.deep_copy()

    @cached_property
    def _phases(self) -> Phases | None:
        return Phases(self.rules.form) if self.rules.form else None

    @property
    def _is_thinking(self) -> bool:
        return self._phases is not None and self._phases.is_thinking

    @property
    def is_settled(self) -> bool:
        """Whether the next mask holds for all later tokens, which then need no round trip."""
        rules = self.rules
        may_think = self._phases is not None and not self._phases.has_answer
        return not (rules.grammar or rules.bad_words.longest or may_think or self.generated < rules.min_tokens)

    def advance(self, token: int) -> None:
        rules = self.rules
        grammar = rules.grammar
        self.generated += 1
        self.unmatched = []
        if rules.bad_words.longest:
            self._recent = (self._recent + chr(token))[-rules.bad_words.longest :]
        was_forced = bool(self._forced)
        if was_forced:
            self._forced.pop(0)
        if self.generated == 1 and rules.opening[:1] == [token] and not self._begins_answer(token):
            self._forced += rules.opening[1:]
            was_forced = True
        if self._phases and not self._phases.has_answer and self._follow_thinking(token):
            return
        if self._gap and allows(rules.gap, token):
            self._gap -= 1
        elif not was_forced:
            self._gap = 0
            self.unmatched = [token] if grammar else []

    def _begins_answer(self, token: int) -> bool:
        rules = self.rules
        return allows(rules.answering, token) and (not rules.grammar or allows(rules.grammar.first_mask, token))

    def _follow_thinking(self, token: int) -> bool:
        """Whether the token belongs to it."""
        rules = self.rules
        phases = self._phases
        assert phases
        text = rules.vocabulary.text_of(token)
        self._tail = (self._tail + text)[-LONGEST_MARKER:]
        was_thinking = phases.is_thinking
        text = self._undecoded + text
        characters, used = codecs.utf_8_decode(text, "replace", False)
        self._undecoded = text[used:]
        thinking, answer = phases.push(characters)
        if not (was_thinking or thinking):
            return False
        self._thought += was_thinking
        vars(self).pop("matcher", None)  # a grammar of free text may have taken the opening tag
        if phases.has_answer:
            self._forced.clear()
            if answer:
                self.unmatched = rules.vocabulary.spell(answer.encode()) if rules.grammar else []
            elif rules.grammar:
                self._gap = GAP_TOKENS
        return True

    def mask(self, of_matcher: Mask | None = None) -> Mask:
        """For the next token. Raises `RequestError` if none is left."""
        rules = self.rules
        vocabulary = rules.vocabulary
        if self._is_thinking and not self._forced and rules.budget is not None and self._thought >= rules.budget:
            assert rules.form and rules.form.thinking
            close = rules.form.thinking.close.encode()
            self._forced += vocabulary.spell(close[self._written(close) :])
        if self._forced:
            return vocabulary.mask_of([self._forced[0]])
        mask = self._thinking_mask() if self._is_thinking else self._answer_mask(of_matcher)
        if barred := rules.bad_words.barred_after(self._recent):
            mask = mask & ~vocabulary.mask_of(barred)
        # The sample may not stop early, unless nothing else is allowed.
        if self.generated < rules.min_tokens and rules.stopping is not None and (mask & ~rules.stopping).any():
            return mask & ~rules.stopping
        if not mask.any():
            raise RequestError(f"no token is allowed after {self.generated} tokens", field=rules.field)
        return mask

    def _thinking_mask(self) -> Mask:
        mask = self.rules.thinking
        for marker, completing in self.rules.overruns.items():
            mask = mask & ~completing[self._written(marker)]
        return mask

    def _answer_mask(self, of_matcher: Mask | None) -> Mask:
        rules = self.rules
        mask = rules.answering
        if rules.grammar:
            mask = mask & (rules.grammar.first_mask if of_matcher is None else of_matcher)
        if self._gap:
            return mask | rules.gap
        return mask | rules.vocabulary.mask_of(rules.opening[:1]) if rules.opening and not self.generated else mask

    def _written(self, marker: bytes) -> int:
        """How many of its bytes the text ends with."""
        return next(count for count in reversed(range(len(marker))) if self._tail.endswith(marker[:count]))
