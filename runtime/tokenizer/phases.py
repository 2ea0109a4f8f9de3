"""Where a sample's thinking ends and its answer begins and ends, as the chat's parser finds them."""

from latentserve.runtime.chat.form import AnswerForm
from latentserve.runtime.chat.parser import AnswerParser, AnswerPhase


class Phases:
    """Sorts a sample's text into thinking and answer, token by token."""

    def __init__(self, form: AnswerForm) -> None:
        self._parser = AnswerParser(form)
        self._may_end = form.max_calls is not None
        self._length = 0  # of all that was pushed
        self._undecided: list[str] = []  # one for each token, while thinking may yet begin
        self._unsure = ""  # the thinking's end, while it may be the start of a marker that belongs to the answer
        self._in_gap = False  # only white space has followed the thinking, and that is part of neither
        self.reasoning_tokens = 0

    @property
    def is_thinking(self) -> bool:
        return self._parser.phase is AnswerPhase.THINKING

    @property
    def has_answer(self) -> bool:
        return self._parser.answer_start is not None

    @property
    def is_over(self) -> bool:
        """It has made as many calls as it may."""
        return self._parser.answer_end is not None

    def note_token(self, end: int) -> None:
        """One of `Delta.tag_ends`, before its text."""
        if self._may_end:
            self._parser.token_ends.append(end)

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
        if parser.phase is AnswerPhase.START:
            return "", ""
        tokens = len(self._undecided)
        earlier = len(self._unsure)
        text = self.flush()
        cut = len(text) if parser.answer_start is None else parser.answer_start - self._length + len(text)
        if cut > earlier or self.is_thinking:
            self.reasoning_tokens += tokens
        if unsure := parser.unsure:
            self._unsure = text[-unsure:]
            return text[:-unsure], ""
        return text[:cut], text[cut:]

    def flush(self) -> str:
        """What was held back because it could have begun the thinking, or ended it."""
        text = self._unsure + "".join(self._undecided)
        self._unsure = ""
        self._undecided.clear()
        return text
