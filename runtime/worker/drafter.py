"""The end of a step with drafts: fill the draft layer's cache, and draw the next step's drafts.

The first pass has the step's own tokens. Each further pass has one token for each row that sampled, and
the header says how many those are, so all ranks run the same passes.
"""

from dataclasses import replace

import torch
from torch import Tensor

from latentserve.kernels.drafts import append_drafts, last_kept
from latentserve.kernels.sampling import SAMPLE_FIELDS, sample
from latentserve.models.batch import Batch
from latentserve.models.decoder import Decoder
from latentserve.models.layers.mtp import DraftLayer
from latentserve.runtime.settings import Settings

from .batches import Batches
from .rows import Rows


class Drafter:
    def __init__(self, settings: Settings, model: Decoder, layer: DraftLayer, rows: Rows, batches: Batches) -> None:
        self._settings, self._model, self._layer, self._rows, self._batches = settings, model, layer, rows, batches

    def follow(self, batch: Batch, states: Tensor, following: Tensor, cache: Tensor) -> Tensor:
        """The draft layer's states for a step that the model has run. `following` is the id after each token.

        After a wrong draft all of a row's entries are wrong, and are written again before they are read.
        """
        return self._run(replace(batch, tokens=batch.tokens._replace(ids=following)), states, cache)

    def draft(self, states: Tensor, samples: Tensor, rows: Tensor, runs: int, live: Tensor, cache: Tensor) -> None:
        """Replace the drafts of `rows`: those of the `runs` decode rows, then of the chunks, then null ones.

        `states` are `follow`'s, one for each of the step's `samples`. A draft is drawn with the settings and the
        noise of the sample that will judge it, so the two agree about as often as their distributions do.
        """
        progress, count, drafts = self._rows.progress, rows.shape[0], self._settings.draft_tokens
        states, positions = last_kept(states, samples, rows, runs, progress)
        logits = states.new_empty(count, self._settings.vocab_size, dtype=torch.float32)
        drawn = rows.new_empty(count, SAMPLE_FIELDS.value)
        for depth in range(1, drafts + 1):
            sample(self._model.logits(states, logits), rows, positions, self._rows.settings, drawn)
            tokens = append_drafts(drawn, rows, depth, progress)
            if depth < drafts:
                states, positions = (
                    self._run(self._batches.paged(tokens, live, 1, count), states, cache),
                    tokens.visible,
                )

    def _run(self, batch: Batch, states: Tensor, cache: Tensor) -> Tensor:
        return self._layer(batch, self._model.collectives.own_tokens(states), cache)
