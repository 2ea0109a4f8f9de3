"""Speculative decoding, at the end of a step: fill the MTP layer's cache, and draw the next step's drafts.

The first pass has the step's own tokens. Each further pass has one token for each row that sampled, and
the header says how many those are, so all ranks run the same passes.
DSpark has one further pass instead, with a block of tokens for each such row.

A step that verifies no drafts runs the first pass alone, which keeps the cache whole. Its rows keep stale drafts,
which the next step that verifies takes as it would any wrong ones.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from latentserve.kernels.drafts import append_drafts, last_kept
from latentserve.kernels.rows import StepTokens
from latentserve.kernels.sampling import SAMPLE_FIELDS, TOKEN
from latentserve.models.batch import Batch
from latentserve.models.decoder import Decoder
from latentserve.models.layers.dspark import Dspark
from latentserve.runtime.settings import Settings

from .inputs import DraftInputs, StepInputs
from .kv_cache import AttentionInputs
from .rows import Rows
from .sampler import Sampler

MakeBatch = Callable[[StepTokens, Tensor, AttentionInputs], Batch]  # (tokens, live, attention)


class Drafter:
    def __init__(self, settings: Settings, model: Decoder, rows: Rows, sampler: Sampler, make_batch: MakeBatch) -> None:
        self._settings = settings
        self._model = model
        self._rows = rows
        self._sampler = sampler
        self._make_batch = make_batch

    def __call__(self, inputs: StepInputs, batch: Batch, hidden_states: Tensor, samples: Tensor) -> None:
        """For a step that the model has run and sampled.

        After a rejected draft all of a row's entries are wrong, and are written again before they are read.
        """
        draft = inputs.draft
        layers = self._model.draft_layers
        assert draft and layers
        draft.shifted_ids[inputs.logits_indices] = samples[:, TOKEN]
        hidden_states = self._model.draft(
            replace(batch, tokens=batch.tokens._replace(ids=draft.shifted_ids)), hidden_states
        )
        if not inputs.header.num_logits or inputs.header.queries == 1:
            return
        if isinstance(layers, Dspark):
            return self._draw_block(layers, draft)
        later = AttentionInputs.all_paged(len(draft.rows), 1, like=draft.rows)
        if layers.selects_once and self._settings.draft_tokens > 1:
            later = replace(later, selected=self._last_selection(inputs, batch, samples, draft.rows))
        self._draw(hidden_states[inputs.padded_logits_indices], samples, draft, len(inputs.decode_rows), later)

    def _last_selection(
        self, inputs: StepInputs, batch: Batch, samples: Tensor, rows: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        """The keys that sparse attention selected for each row's last kept token. An idle replica has none."""
        [first] = [metadata.paged_queries for spec, metadata in batch.attention.items() if spec.top_k]
        if first is None:
            return None
        sampled = torch.arange(inputs.header.num_tokens, device=rows.device)[inputs.padded_logits_indices]
        kept, _ = last_kept(sampled[:, None], samples, rows, len(inputs.decode_rows), self._rows.progress)
        return first.block_table[kept[:, 0]], first.seq_lens[kept[:, 0]] * (rows > 0)

    def _draw(
        self, hidden_states: Tensor, samples: Tensor, draft: DraftInputs, num_decodes: int, later: AttentionInputs
    ) -> None:
        """Replace the drafts of `draft.rows`. `hidden_states` are the MTP layer's, one for each sample.

        A draft is drawn with the settings and the noise of the sample that will verify it, so the two agree about
        as often as their distributions do.
        """
        rows = draft.rows
        progress = self._rows.progress
        hidden_states, positions = last_kept(hidden_states, samples, rows, num_decodes, progress)
        logits = self._sampler.new_logits(len(rows))
        drawn = rows.new_empty(len(rows), SAMPLE_FIELDS.value)
        for depth in range(1, self._settings.draft_tokens + 1):
            self._sampler.draw(hidden_states, rows, positions, logits, drawn)
            tokens = append_drafts(drawn, rows, depth, progress)
            if depth < self._settings.draft_tokens:
                batch = self._make_batch(tokens, draft.live, later)
                hidden_states = self._model.draft(batch, hidden_states)
                positions = tokens.seq_lens

    def _draw_block(self, layers: Dspark, draft: DraftInputs) -> None:
        """As `_draw`. A block's tokens see each other, so all of it runs, however few drafts are wanted."""
        rows = draft.rows
        progress = self._rows.progress
        size = layers.sizes.block
        positions = progress.lengths[rows]
        previous = progress.next_ids[rows, 0]
        ids = rows.new_full((len(rows), size), layers.sizes.noise_token)
        ids[:, 0] = previous
        places = positions[:, None] + torch.arange(size, dtype=rows.dtype, device=rows.device)
        unpaged = torch.zeros_like(ids).flatten()
        block = StepTokens(
            ids=ids.flatten(),
            rows=rows[:, None].expand_as(ids).flatten().contiguous(),
            positions=places.clamp(max=self._settings.max_model_len - 1).flatten(),
            slot_mapping=unpaged,
            seq_lens=unpaged,
        )
        batch = self._make_batch(block, draft.live * size, AttentionInputs.all_paged(0, 1, like=rows))
        hidden_states = layers.run_blocks(self._model.embed(block.ids), batch).unflatten(0, (-1, size))
        logits = self._sampler.new_logits(len(rows))
        drawn = rows.new_empty(len(rows), SAMPLE_FIELDS.value)
        for depth in range(1, self._settings.draft_tokens + 1):
            bias = layers.logit_bias(previous)
            self._sampler.draw(hidden_states[:, depth - 1], rows, positions, logits, drawn, bias=bias)
            tokens = append_drafts(drawn, rows, depth, progress)
            previous = tokens.ids
            positions = tokens.seq_lens
