"""Runs step plans on one rank: pack, forward, sample, draft. It holds no socket, and never waits for the device."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from latentserve.kernels.backend import nvtx_range
from latentserve.kernels.rows import StepTokens, advance_rows, lay_out_tokens
from latentserve.kernels.sampling import SAMPLE_FIELDS
from latentserve.models.batch import Batch, PrefixPass, Scratch
from latentserve.models.decoder import Decoder
from latentserve.models.layers.residual import Sublayer
from latentserve.parallel.all_to_all import AllToAll
from latentserve.parallel.collectives import Collectives
from latentserve.parallel.overlap import join_tokens, live_in, split_tokens
from latentserve.runtime.messages import DecodeGraph, Eager, Header, Masks, Plan, PrefillGraph, StepForm
from latentserve.runtime.settings import Settings

from .drafter import Drafter
from .eplb import Eplb
from .graphs import Graphs, capturing
from .inputs import Packer, StepInputs
from .kv_cache import AttentionInputs, KvCache
from .packed_mlps import PackedMlps
from .results import PendingResult
from .routed_experts import RoutingRecorder
from .rows import Rows
from .sampler import Sampler
from .transfers import download


def _all_to_all(collectives: Collectives, live: Tensor, tokens: int, form: StepForm | None) -> AllToAll | None:
    if collectives.layout.moe_dispatch != "all-to-all":
        return None
    return collectives.new_all_to_all(live, tokens, exact=isinstance(form, Eager) and form.exact_dispatch)


class Worker:
    receive_masks: Callable[[], Masks]  # its owner's; waits for those that follow the current plan

    def __init__(self, settings: Settings, model: Decoder) -> None:
        device = self._device = model.weights.device
        self._settings = settings
        self.model = model
        self.rows = Rows(settings, device)
        self.kv_cache = KvCache(model.caches, settings, self.rows.progress.block_table)
        self.kv_cache.allocate(pages=0)
        self.eplb = Eplb(model.collectives, [layer.experts for layer in model.moe_layers])
        self._packer = Packer(settings, self.rows, self.kv_cache, device)
        self._sampler = Sampler(settings, model, self.rows.sampling)
        self._drafter = Drafter(settings, model, self.rows, self._sampler, self._batch)
        self._graphs = Graphs(device)
        shape = settings.routed_experts
        self._recorder = RoutingRecorder(settings, shape, model) if shape else None
        self._routed_experts = self._recorder.columns if self._recorder else [{}] * settings.most_micro_batches
        self._packed_mlps = PackedMlps(settings, model, self._routed_experts)
        self._overlapping = model.collectives.for_overlap()
        self._prefix_passes: list[PrefixPass] = []
        self._masks_follow = False

        # Graphs read and write fixed memory.
        samples = settings.max_running * settings.queries
        graph_tokens = settings.padded(max(settings.graph_tokens, default=0))
        self._logits = self._sampler.new_logits(samples)
        self._samples = torch.zeros(samples, SAMPLE_FIELDS.value, dtype=torch.int32, device=device)
        self._prefill_graph_input = StepTokens.empty(self._samples, graph_tokens)
        self._prefill_graph_output = model.embedding.new_empty(graph_tokens, model.hidden_width)

    def run(self, plan: Plan) -> PendingResult:
        header, work = plan.header, plan.work
        with nvtx_range(f"step {header.step}"):
            with nvtx_range("pack"):
                inputs = self._packer.pack(plan)
                self.rows.apply(inputs.row_changes)
                self.kv_cache.states.copy(inputs.state_copies.restores)
                self._set_cut_inputs(inputs)
                self._masks_follow = work.masks_follow
            results: dict[str, Tensor] = {}
            if isinstance(header.form, DecodeGraph):
                self._graphs.run(header.form, lambda: self._step(inputs))
            else:
                hidden_states = self._step(inputs)
                if inputs.scoring is not None:
                    results |= self._sampler.score(hidden_states, inputs.scoring, work.top_logprobs)
            self.kv_cache.states.copy(inputs.state_copies.saves)
            count = work.num_decodes * header.queries + sum(chunk.sample for chunk in work.chunks)
            results["samples"] = self._samples[:count]
            if work.top_logprobs:
                results |= self._sampler.top_logprobs(self._logits, header.num_logits, count, work.top_logprobs)
            if self._recorder:
                results |= self._recorder.results(header)
            tensors, arrived = download(results, self._device)
        return PendingResult(step=header.step, collectives=self.model.collectives, arrived=arrived, tensors=tensors)

    def capture(self, plans: list[Plan], progress: Callable[[float], None]) -> None:
        """Record the CUDA graphs for steps of these plans' forms."""
        with capturing(self._device):
            self._packed_mlps.capture()
            for done, plan in enumerate(plans):
                inputs = self._packer.pack(plan)
                if isinstance(plan.header.form, DecodeGraph):
                    self._graphs.capture(plan.header.form, partial(self._step, inputs))
                else:
                    tokens = self._lay_out(inputs)
                    self._graphs.capture(plan.header.form, partial(self._graphed_forward, inputs, tokens))
                progress(done / len(plans))

    def give_up_memory(self) -> list[Tensor]:
        """Drop the cache and the graphs. Returns the other large tensors, but for the weights."""
        self.kv_cache.release()
        self._graphs.clear()
        self._packed_mlps.drop_graphs()
        sampling = self.rows.sampling
        return [
            self._logits,
            self._prefill_graph_output,
            self._packed_mlps.tokens,
            sampling.token_counts,
            sampling.bias,
        ]

    def _step(self, inputs: StepInputs) -> Tensor:
        """Returns the model's final hidden states. A decode graph is a capture of all this, cut before sampling."""
        form = inputs.header.form
        tokens = self._lay_out(inputs)
        batch = None
        with nvtx_range("forward"):
            if isinstance(form, PrefillGraph):
                self._graphs.run(form, partial(self._graphed_forward, inputs, tokens))
                hidden_states = self._prefill_graph_output[: form.tokens]
            else:
                batch = self._step_batch(inputs, tokens)
                hidden_states = self.model(batch)
        if inputs.page_copies:
            self.kv_cache.copy_pages(*inputs.page_copies)
        if self._recorder:
            self._recorder.note_slots(tokens)
        with nvtx_range("sample"):
            samples = self._sample(inputs, tokens, hidden_states)
        if inputs.draft:
            with nvtx_range("draft"):
                self._drafter(inputs, batch or self._step_batch(inputs, tokens), hidden_states, samples)
        return hidden_states

    def _lay_out(self, inputs: StepInputs) -> StepTokens:
        """Each token's id, position and cache slot, from the rows' progress on the device."""
        count = inputs.header.num_tokens
        if isinstance(inputs.header.form, PrefillGraph):
            tokens = StepTokens(*(field[:count] for field in self._prefill_graph_input))
        else:
            tokens = StepTokens.empty(inputs.live, count)
        lay_out_tokens(inputs.decode_rows, inputs.header.queries, inputs.prompt, self.rows.progress, tokens)
        if inputs.runs:
            self.kv_cache.states.begin(inputs.runs, tokens)
        return tokens

    def _graphed_forward(self, inputs: StepInputs, tokens: StepTokens) -> None:
        self._prefill_graph_output[: inputs.header.num_tokens] = self.model(self._step_batch(inputs, tokens))

    def _set_cut_inputs(self, inputs: StepInputs) -> None:
        """What runs between a graph's pieces reads the step from here."""
        header = inputs.header
        if header.packed:
            self._packed_mlps.begin(header, inputs.live)
        cells = self.rows.progress.block_table.view(-1)
        self._prefix_passes = [PrefixPass(cells[which], tiles) for which, tiles in inputs.prefix_passes]

    def _for_prefix_passes(self, attend: Callable[..., None], *tensors: Tensor) -> None:
        def attend_all(*tensors: Tensor) -> None:
            for prefix_pass in self._prefix_passes:
                attend(prefix_pass, *tensors)

        self._graphs.cut(attend_all, *tensors)

    def _run_packed(self, sublayer: Sublayer, x: Tensor) -> Tensor:
        x = split_tokens(x, self._settings.micro_batches(len(x) * self._settings.layout.tp))
        out = self.model.embedding.new_zeros(*x.shape[:2], self.model.config.hidden_size)
        self._graphs.cut(partial(self._packed_mlps.run, sublayer), x, out)
        return join_tokens(out.unbind())

    def _step_batch(self, inputs: StepInputs, tokens: StepTokens) -> Batch:
        batch = self._batch(tokens, inputs.live, inputs.attention, inputs.header)
        return replace(batch, prompt_embeds=inputs.prompt_embeds, runs=inputs.runs)

    def _batch(
        self, tokens: StepTokens, live: Tensor, attention: AttentionInputs, header: Header | None = None
    ) -> Batch:
        """A further draft pass has no `header`."""
        collectives = self.model.collectives
        form = header.form if header else None
        return Batch(
            tokens=tokens,
            live=live,
            caches=self.kv_cache.tensors | self.kv_cache.states.tensors,
            attention=self.kv_cache.build_metadata(tokens, attention, self._for_prefix_passes),
            collectives=collectives,
            all_to_all=_all_to_all(collectives, live, len(tokens.ids), form),
            scratch=Scratch(self._device),
            piecewise=isinstance(form, PrefillGraph),
            run_packed=self._run_packed if header and header.packed else None,
            routed_experts=self._routed_experts[0],
            micro_batches=tuple(self._micro_batches(header, live)) if header and not header.packed else (),
        )

    def _micro_batches(self, header: Header, live: Tensor) -> Iterator[Batch]:
        """Their results are reduced before the norm, not in it. To round alike, a deterministic small step is one."""
        settings = self._settings
        parts = settings.micro_batches(header.num_tokens)
        if parts == 1 and not (settings.overlap_tokens and settings.deterministic):
            return
        collectives = self._overlapping if parts > 1 else self.model.collectives
        for part in range(parts):
            own = live_in(part, parts, live)
            all_to_all = _all_to_all(collectives, own, header.num_tokens // parts, header.form)
            yield Batch.for_mlps(own, collectives, self._routed_experts[part], all_to_all)

    def _await_masks(self, queries: int, sampling_rows: Tensor, drafting_rows: Tensor) -> None:
        """The device meanwhile runs the forward pass. A row that is skipped becomes the null row from here on."""
        if not self._masks_follow:
            return
        changes, skipped = self._packer.pack_masks(self.receive_masks())
        self.rows.apply(changes)
        if len(skipped):
            sampling_rows.unfold(0, queries, queries).index_fill_(0, skipped.long(), 0)
            if len(drafting_rows):
                drafting_rows.index_fill_(0, skipped.long(), 0)

    def _sample(self, inputs: StepInputs, tokens: StepTokens, hidden_states: Tensor) -> Tensor:
        """Draw the next tokens, verify the drafts against them, and move the rows forward."""
        if not inputs.header.num_logits:
            return self._samples[:0]
        rows = tokens.rows[inputs.logits_indices] if inputs.sample_rows is None else inputs.sample_rows
        positions = tokens.positions[inputs.logits_indices]
        samples = self._samples[: len(rows)]
        queries = inputs.header.queries
        # The rows that have drafts to verify. Every other row has one sample, as a prompt's last chunk has.
        num_verifying = len(inputs.decode_rows) if queries > 1 else 0
        self._graphs.cut(partial(self._await_masks, queries), rows, inputs.draft.rows if inputs.draft else rows[:0])
        self._sampler.draw(
            hidden_states[inputs.padded_logits_indices], rows, positions, self._logits, samples, num_verifying
        )
        if len(rows):
            advance_rows(samples, rows, positions, num_verifying, self.rows.progress, self.rows.sampling)
        return samples
