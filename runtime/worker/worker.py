"""Runs step plans on one rank: pack, forward, sample, draft. It holds no socket, and never waits for the device."""

import torch
from torch import Tensor

from latentserve.kernels.backend import nvtx_range
from latentserve.kernels.logprobs import logsumexp, top_tokens
from latentserve.kernels.rows import StepTokens, advance_rows, lay_out_tokens
from latentserve.kernels.sampling import SAMPLE_FIELDS, sample
from latentserve.models.batch import Batch, Scratch
from latentserve.models.decoder import Decoder
from latentserve.runtime.messages import DecodeGraph, Eager, Plan, PrefillGraph
from latentserve.runtime.settings import Settings

from .drafter import Drafter
from .eplb import Eplb
from .graphs import Graphs
from .inputs import Packer, StepInputs
from .kv_cache import AttentionInputs, KvCache
from .results import PendingResult
from .rows import Rows
from .transfers import download

SCORING_ROWS = 256  # prompt logits are made this many rows at a time


class Worker:
    def __init__(self, settings: Settings, model: Decoder) -> None:
        device = self._device = model.weights.device
        self._settings = settings
        self.model = model
        self.rows = Rows(settings, device)
        self.kv_cache = KvCache(model.caches, settings, self.rows.progress.block_table)
        self.kv_cache.allocate(pages=0)
        self.eplb = Eplb(model.collectives, [layer.experts for layer in model.moe_layers])
        self._packer = Packer(settings, self.rows, device)
        self._drafter = Drafter(settings, model, self.rows, self._batch)
        self._graphs = Graphs(device)

        # Graphs read and write fixed memory.
        samples = settings.max_running * settings.queries
        graph_tokens = settings.padded(max(settings.graph_tokens, default=0))
        self._logits = torch.empty(samples, settings.vocab_size, dtype=torch.float32, device=device)
        self._samples = torch.zeros(samples, SAMPLE_FIELDS.value, dtype=torch.int32, device=device)
        self._prefill_graph_input = StepTokens.empty(self._samples, graph_tokens)
        self._prefill_graph_output = model.embedding.new_empty(graph_tokens, model.config.hidden_size)

    def run(self, plan: Plan) -> PendingResult:
        header, work = plan.header, plan.work
        with nvtx_range(f"step {header.step}"):
            with nvtx_range("pack"):
                inputs = self._packer.pack(plan)
                self.rows.apply(inputs.row_changes)
            results: dict[str, Tensor] = {}
            if isinstance(header.form, DecodeGraph):
                self._graphs.run(header.form, lambda: self._step(inputs))
            else:
                hidden_states = self._step(inputs)
                if inputs.scoring is not None:
                    results |= self._score(hidden_states, inputs.scoring, work.top_logprobs)
            count = work.num_decodes * header.queries + sum(chunk.sample for chunk in work.chunks)
            results["samples"] = self._samples[:count]
            if work.top_logprobs and count:
                results |= self._top_logprobs("sampled", self._logits[:count], work.top_logprobs)
            tensors, arrived = download(results, self._device)
        return PendingResult(
            step=header.step, replica=self.model.collectives.layout.replica, arrived=arrived, tensors=tensors
        )

    def capture(self, plan: Plan) -> None:
        """Record the CUDA graph for steps of this plan's form."""
        inputs = self._packer.pack(plan)
        if isinstance(plan.header.form, DecodeGraph):
            self._graphs.capture(plan.header.form, lambda: self._step(inputs))
        else:
            tokens = self._lay_out(inputs)
            self._graphs.capture(plan.header.form, lambda: self._graphed_forward(inputs, tokens))

    def give_up_memory(self) -> list[Tensor]:
        """Drop the cache and the graphs. Returns the other large tensors, but for the weights."""
        self.kv_cache.release()
        self._graphs = Graphs(self._device)
        return [self._logits, self._prefill_graph_output, self.rows.sampling.token_counts, self.rows.sampling.bias]

    def _step(self, inputs: StepInputs) -> Tensor:
        """Returns the model's final hidden states. A decode graph is a capture of all this."""
        form = inputs.header.form
        tokens = self._lay_out(inputs)
        batch = None
        with nvtx_range("forward"):
            if isinstance(form, PrefillGraph):
                self._graphs.run(form, lambda: self._graphed_forward(inputs, tokens))
                hidden_states = self._prefill_graph_output[: form.tokens]
            else:
                exact = isinstance(form, Eager) and form.exact_dispatch
                batch = self._batch(tokens, inputs.live, inputs.attention, exact_dispatch=exact)
                hidden_states = self.model(batch)
        with nvtx_range("sample"):
            samples = self._sample(inputs, tokens, hidden_states)
        if inputs.draft:
            with nvtx_range("draft"):
                self._drafter(
                    inputs, batch or self._batch(tokens, inputs.live, inputs.attention), hidden_states, samples
                )
        return hidden_states

    def _lay_out(self, inputs: StepInputs) -> StepTokens:
        """Each token's id, position and cache slot, from the rows' progress on the device."""
        count = inputs.header.num_tokens
        if isinstance(inputs.header.form, PrefillGraph):
            tokens = StepTokens(*(field[:count] for field in self._prefill_graph_input))
        else:
            tokens = StepTokens.empty(inputs.live, count)
        return lay_out_tokens(inputs.decode_rows, inputs.prompt, self.rows.progress, tokens)

    def _graphed_forward(self, inputs: StepInputs, tokens: StepTokens) -> None:
        self._prefill_graph_output[: inputs.header.num_tokens] = self.model(
            self._batch(tokens, inputs.live, inputs.attention)
        )

    def _batch(
        self, tokens: StepTokens, live: Tensor, attention: AttentionInputs, *, exact_dispatch: bool = False
    ) -> Batch:
        collectives = self.model.collectives
        all_to_all = None
        if collectives.layout.moe_dispatch == "all-to-all":
            all_to_all = collectives.new_all_to_all(live, len(tokens.ids), exact=exact_dispatch)
        return Batch(
            tokens=tokens,
            live=live,
            caches=self.kv_cache.tensors,
            attention=self.kv_cache.build_metadata(tokens, attention),
            collectives=collectives,
            all_to_all=all_to_all,
            scratch=Scratch(self._device),
        )

    def _sample(self, inputs: StepInputs, tokens: StepTokens, hidden_states: Tensor) -> Tensor:
        """Draw the next tokens, verify the drafts against them, and move the rows forward."""
        if not inputs.header.num_logits:
            return self._samples[:0]
        logits = self.model.logits(
            hidden_states[inputs.padded_logits_indices], self._logits[: inputs.header.num_logits]
        )
        rows = tokens.rows[inputs.logits_indices]
        samples = self._samples[: len(rows)]
        if len(rows):  # an idle replica has only padding
            positions = tokens.positions[inputs.logits_indices]
            num_decodes = len(inputs.decode_rows)
            sample(logits[: len(rows)], rows, positions, self.rows.sampling, samples, num_decodes)
            advance_rows(samples, rows, positions, num_decodes, self.rows.progress, self.rows.sampling)
        return samples

    def _score(self, hidden_states: Tensor, scoring: Tensor, top: int) -> dict[str, Tensor]:
        """Prompt logprobs."""
        parts = []
        for tokens, targets in scoring.split(SCORING_ROWS, dim=1):
            logits = self._logits.new_empty(len(tokens), self._settings.vocab_size)
            self.model.logits(hidden_states[tokens], logits)
            logprobs = logits.gather(1, targets[:, None].long())[:, 0] - logsumexp(logits)
            parts.append({"scored.logprobs": logprobs} | (self._top_logprobs("scored", logits, top) if top else {}))
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def _top_logprobs(self, kind: str, logits: Tensor, count: int) -> dict[str, Tensor]:
        values, ids = top_tokens(logits, count, batch_invariant=self._settings.deterministic)
        return {f"{kind}.top_ids": ids.int(), f"{kind}.top_logprobs": values - logsumexp(logits)[:, None]}
