"""When one request's tokens came."""

from dataclasses import dataclass, field


@dataclass
class Timeline:
    """One request. All times are in seconds, on one clock."""

    start: float
    end: float = 0.0
    deltas: list[tuple[float, int, int]] = field(default_factory=list)  # time, sample, tokens; none is empty
    prompt_tokens: int = 0
    cached_tokens: int = 0
    refusal: str | None = None

    def token_gaps(self) -> list[float]:
        """ITL: one for each token after a sample's first delta. The tokens of a delta share the wait for it evenly."""
        gaps: list[float] = []
        last: dict[int, float] = {}
        for now, sample, tokens in self.deltas:
            if sample in last:
                gaps += [(now - last[sample]) / tokens] * tokens
            last[sample] = now
        return gaps

    def spread(self, tokens: int) -> None:
        """Makes the deltas hold `tokens` in all, evenly. Without any, they all came at the end."""
        deltas = self.deltas or [(self.end, 0, 1)]
        ends = [-(-tokens * index // len(deltas)) for index in range(len(deltas) + 1)]
        shares = [(now, sample, ends[index + 1] - ends[index]) for index, (now, sample, _) in enumerate(deltas)]
        self.deltas = [share for share in shares if share[2]]
