"""From hidden states to samples and logprobs.

Under TP the head gives each rank a shard of the vocabulary. A few samples are drawn by every rank, after an all-gather.
Many are dealt out: an all-to-all gives each rank whole logits for its share of them, and only the samples are gathered.
"""

import torch
from torch import Tensor

from latentserve.kernels.logprobs import logsumexp, top_tokens
from latentserve.kernels.sampling import SAMPLE_FIELDS, SamplingState, sample
from latentserve.models.decoder import Decoder
from latentserve.parallel.collectives import Scope
from latentserve.runtime.settings import Settings
from latentserve.runtime.step_forms import LEAST_DEALT, drawn_by_a_rank

SCORING_ROWS = 256  # prompt logits are made this many rows at a time


class Sampler:
    def __init__(self, settings: Settings, model: Decoder, state: SamplingState) -> None:
        self._settings = settings
        self._model = model
        self._state = state
        self._group = model.collectives.groups[Scope.REPLICA]
        self._tp_rank = model.collectives.layout.tp_rank

    def new_logits(self, most_samples: int) -> Tensor:
        """Room for this rank's logits in any `draw`."""
        rows = max(min(most_samples, LEAST_DEALT), self._share(most_samples))
        return torch.empty(rows, self._settings.vocab_size, dtype=torch.float32, device=self._model.weights.device)

    def draw(
        self,
        hidden_states: Tensor,
        rows: Tensor,
        positions: Tensor,
        logits: Tensor,
        out: Tensor,
        num_decodes: int = 0,
        bias: Tensor | None = None,
    ) -> None:
        """Fill `out` with a sample for each of `rows`. Further `hidden_states` are padding, for equal collectives."""
        share = self._share(len(hidden_states))
        logits = self._model.logits(hidden_states, logits[:share], bias)
        if share == len(hidden_states):
            if len(rows):  # an idle replica has only padding
                sample(logits[: len(rows)], rows, positions, self._state, out, num_decodes)
            return
        first = self._tp_rank * share
        mine = slice(first, first + share)
        drawn = out.new_empty(share, SAMPLE_FIELDS.value)
        if count := len(rows[mine]):
            own_decodes = max(0, num_decodes - first // self._settings.queries)
            sample(logits[:count], rows[mine], positions[mine], self._state, drawn[:count], own_decodes)
        out.copy_(self._model.collectives.gather_samples(drawn, self._settings.vocab_size)[: len(out)])

    def top_logprobs(self, logits: Tensor, padded: int, samples: int, top: int) -> dict[str, Tensor]:
        """For the first `samples` of the `padded` ones whose `draw` filled `logits`."""
        share = self._share(padded)
        if share == padded:
            return self._best("sampled", logits[:samples], top) if samples else {}
        best = self._best("sampled", logits[:share], top)
        return {name: self._group.all_gather(values.contiguous())[:samples] for name, values in best.items()}

    def score(self, hidden_states: Tensor, scoring: Tensor, top: int) -> dict[str, Tensor]:
        """Prompt logprobs."""
        parts = []
        for tokens, targets in scoring.split(SCORING_ROWS, dim=1):
            logits = hidden_states.new_empty(len(tokens), self._settings.vocab_size, dtype=torch.float32)
            self._model.logits(hidden_states[tokens], logits)
            logprobs = logits.gather(1, targets[:, None].long())[:, 0] - logsumexp(logits)
            parts.append({"scored.logprobs": logprobs} | (self._best("scored", logits, top) if top else {}))
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def _share(self, samples: int) -> int:
        return drawn_by_a_rank(samples, self._group.size, self._settings.queries)

    def _best(self, kind: str, logits: Tensor, count: int) -> dict[str, Tensor]:
        values, ids = top_tokens(logits, count, batch_invariant=self._settings.deterministic)
        return {f"{kind}.top_ids": ids.int(), f"{kind}.top_logprobs": values - logsumexp(logits)[:, None]}
