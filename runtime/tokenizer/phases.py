"""Where a sample's thinking ends and its answer begins and ends, as the chat's parser finds them."""

from latentserve.runtime.chat.form import AnswerForm
from latentserve.runtime.chat.parser import AnswerParser, Phase

LONGEST_MARKER = 64  # characters


class Phases:
    """Sorts a sample's text into thinking and answer, token by token."""

    def __init__(self, form: AnswerForm) -> None:
        self._parser = AnswerParser(form)
        self._may_end = form.max_calls is not None
        self._length = 0  # of all that was pushed
        self._undecided: list[str] = []  # one for each token, while thinking may yet begin
        self._recent = ""
        self._in_gap = False  # only white space has followed the thinking, and that is part of neither
        self.reasoning_tokens = 0
        self.late_start = ""  # the answer's first characters, if they passed for thinking: a marker of several tokens

    @property
    def is_thinking(self) -> bool:
        return self._parser.phase is Phase.THINKING

    @property
    def has_answer(self) -> bool:
        return self._parser.answer_start is not None

    @property
    def is_over(self) -> bool:
        """It has made as many calls as it may."""
        return self._parser.answer_end is not None

    def push(self, text: str) -> tuple[str, str]:
        """One token's text. Returns what is now known to precede the answer, and what belongs to it."""
        before, answer = self._sorted(text)
        if before or self._in_gap:
            cut = len(answer) - len(answer.lstrip())
            self._in_gap = cut == len(answer)
            return before + answer[:cut], answer[cut:]
        return before, answer

    def _sorted(self, text: str) -> tuple[str, str]:
        parser = self._parser
        had_answer = self.has_answer
        if had_answer and not self._may_end:
            return "", text
        parser.push(text)
        self._length += len(text)
        if parser.answer_end is not None:
            text = text[: max(0, parser.answer_end - self._length + len(text))]
            self._length = parser.answer_end
        if had_answer:
            return "", text
        self._undecided.append(text)
        if parser.phase is Phase.START:
            return "", ""
        tokens = len(self._undecided)
        text = self.flush()
        cut = len(text) if parser.answer_start is None else parser.answer_start - self._length + len(text)
        if cut > 0 or self.is_thinking:
            self.reasoning_tokens += tokens
        if cut < 0:
            self.late_start = self._recent[cut:]
            return "", text
        self._recent = (self._recent + text)[-LONGEST_MARKER:]
        return text[:cut], text[cut:]

    def flush(self) -> str:
        """What was held back because it could have begun the thinking."""
        text = "".join(self._undecided)
        self._undecided.clear()
        return text
