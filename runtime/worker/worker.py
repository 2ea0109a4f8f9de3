"""Runs step plans on one rank. It holds no socket, and never waits for the device."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.logprobs import log_mass, top_tokens
from latentserve.kernels.rows import StepTokens, advance_rows, lay_out_tokens
from latentserve.kernels.sampling import KEPT, LOGPROB, SAMPLE_FIELDS, TOKEN, sample
from latentserve.models.batch import Batch, PrefixPass
from latentserve.models.decoder import Decoder
from latentserve.models.layers.mtp import DraftLayer
from latentserve.runtime.messages import (
    DecodeGraph,
    Eager,
    Header,
    Plan,
    PrefillGraph,
    Result,
    Scores,
    Work,
    mask_words,
)
from latentserve.runtime.settings import Settings

from .arrangement import arrange, following_ids
from .batches import Batches
from .drafter import Drafter
from .eplb import Balance
from .prefill_graphs import PrefillGraphs
from .rows import Rows
from .transfers import PinnedRing, Upload

SCORING_ROWS = 256  # prompt logits are made this many rows at a time


@dataclass(frozen=True)
class PendingResult:
    step: int
    replica: int
    arrived: torch.cuda.Event | None
    tensors: dict[str, Tensor]  # on the host once `arrived` has passed

    def wait(self) -> Result:
        if self.arrived:
            torch.cuda.set_device(self.arrived.device)  # or this thread would open a context on GPU 0
            self.arrived.synchronize()
        arrays = {name: tensor.numpy() for name, tensor in self.tensors.items()}
        samples = arrays["samples"]
        arrays["sampled.logprobs"] = samples[:, LOGPROB]
        sampled, scored = (
            Scores(*(arrays.get(f"{kind}.{field}", samples[:0]).tobytes() for field in Scores.__struct_fields__))
            for kind in ("sampled", "scored")
        )
        return Result(
            self.step, self.replica, np.where(samples[:, KEPT], samples[:, TOKEN], -1).tobytes(), sampled, scored
        )


def _top_logprobs(logits: Tensor, count: int) -> dict[str, Tensor]:
    values, ids = top_tokens(logits, count)
    return {"top_ids": ids.int(), "top_logprobs": values - log_mass(logits)[:, None]}


class Worker:
    def __init__(
        self, settings: Settings, replica: int, model: Decoder, device: torch.device, draft: DraftLayer | None = None
    ) -> None:
        self._settings, self._replica, self.model, self._device = settings, replica, model, device
        self._rows = Rows(settings, device)
        self._batches = Batches(model, getattr(torch, settings.dtype), self._rows.progress)
        self._drafter = Drafter(settings, model, draft, self._rows, self._batches) if draft else None
        self._attentions = [*model.attentions, draft.attention] if draft else model.attentions
        self._uploads, self._downloads = PinnedRing(device), PinnedRing(device)
        # Graphs read and write fixed memory. A decode upload is the live counts, the rows, page changes, masks.
        most = (
            2 * settings.layout.dp
            + settings.padded(settings.max_running)
            + 3 * self._rows.progress.page_table.numel()
            + 24
        )
        most += settings.max_running * (1 + mask_words(settings.vocab_size))
        samples = settings.max_running * settings.queries
        self._graph_input = torch.zeros(most, dtype=torch.int32, device=device)
        self._logits = torch.empty(samples, settings.vocab_size, dtype=torch.float32, device=device)
        self._samples = torch.zeros(samples, SAMPLE_FIELDS.value, dtype=torch.int32, device=device)
        self._start_without_graphs()
        self.balance = Balance(model.collectives, [part.expert_counts for part in (model, draft) if part])
        self.caches: list[Tensor] = []  # the draft layer's is the last
        self.allocate_cache(0)

    @property
    def page_bytes(self) -> int:
        return sum(cache[: self._settings.page_size].nbytes for cache in self.caches)

    def allocate_cache(self, pages: int) -> None:
        """The null page and `pages` more for each layer. No kernel reads a slot before it is written."""
        slots, dtype = (pages + 1) * self._settings.page_size, getattr(torch, self._settings.dtype)
        self.caches = [
            attention.cache_entry.allocate(slots, dtype, self._device, self._settings.fp8_cache)
            for attention in self._attentions
        ]
        for cache in self.caches:
            cache[: self._settings.page_size] = 0

    def give_up_memory(self) -> list[Tensor]:
        """Drop the cache and the graphs. Returns the other large tensors, but for the weights."""
        self.caches = []
        self._start_without_graphs()
        return [self._logits, self._rows.settings.marks, self._rows.settings.bias]

    def _start_without_graphs(self) -> None:
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._graph_pool = pool = torch.cuda.graph_pool_handle() if self._device.type == "cuda" else None
        self.prefill = PrefillGraphs(
            self._settings, self._batches, lambda batch: self.model(batch, self.caches), self._device, pool
        )

    def capture(self, header: Header) -> None:
        """Record the graph for decode steps of this shape."""
        forward = self._prepare(header, Work())
        graph = self._graphs[header.samples] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._graph_pool, capture_error_mode="thread_local"):
            forward()

    def run(self, plan: Plan) -> PendingResult:
        header, work = plan.header, plan.work
        scores = {}
        if isinstance(header.form, DecodeGraph) and header.samples in self._graphs:
            self._upload_decode(header, work)
            self._graphs[header.samples].replay()
        else:
            scores = self._prepare(header, work)()
        count = len(work.decode_rows) // 4 * header.queries + sum(chunk.sample for chunk in work.chunks)
        tensors = {"samples": self._samples[:count]} | {f"scored.{name}": value for name, value in scores.items()}
        if work.top_logprobs and count:
            best = _top_logprobs(self._logits[:count], work.top_logprobs)
            tensors |= {f"sampled.{name}": value for name, value in best.items()}
        copies, arrived = self._downloads.download(list(tensors.values()))
        return PendingResult(header.step, self._replica, arrived, dict(zip(tensors, copies, strict=True)))

    def _prepare(self, header: Header, work: Work) -> Callable[[], dict[str, Tensor]]:
        return (
            self._prepare_decode(header, work)
            if isinstance(header.form, DecodeGraph)
            else self._prepare_mixed(header, work)
        )

    def _upload_decode(self, header: Header, work: Work) -> list[Tensor]:
        """Live counts, rows padded with the null row and, for drafts, live rows: at the same place in every step."""
        size = header.samples // header.queries
        rows = np.zeros(self._settings.padded(size) if self._drafter else size, np.int32)
        rows[: len(work.decode_rows) // 4] = np.frombuffer(work.decode_rows, np.int32)
        upload = Upload()
        inputs = [upload.add(header.live), upload.add(rows)]
        if self._drafter:
            inputs.append(upload.add(header.drafting))
        update_rows = self._rows.stage(work, upload)
        self._uploads.upload(upload, self._graph_input)
        update_rows()
        return [upload.view(handle) for handle in inputs]

    def _prepare_decode(self, header: Header, work: Work) -> Callable[[], dict[str, Tensor]]:
        live, rows, *live_rows = self._upload_decode(header, work)
        count, runs, nothing = header.samples, header.samples // header.queries, rows[:0].view(0, 3)

        def forward() -> dict[str, Tensor]:
            tokens = lay_out_tokens(rows[:runs], nothing, self._rows.progress, StepTokens.empty(rows, header.tokens))
            batch = self._batches.paged(tokens, live, header.queries, count)
            states = self.model(batch, self.caches)
            self._sample(states[:count], tokens.rows[:count], tokens.positions[:count], runs)
            if self._drafter:
                following = rows.new_zeros(header.tokens)
                following[:count] = self._samples[:count, TOKEN]
                states = self._drafter.follow(batch, states, following, self.caches[-1])
                self._drafter.draft(states, self._samples, rows, runs, live_rows[0], self.caches[-1])
            return {}

        return forward

    def _prepare_mixed(self, header: Header, work: Work) -> Callable[[], dict[str, Tensor]]:
        decode_rows = np.frombuffer(work.decode_rows, np.int32)
        runs = len(decode_rows)
        order, upload = arrange(runs * header.queries, work.chunks, self._settings), Upload()
        paged, graph_paged = order.expanded.start, header.form.paged if isinstance(header.form, PrefillGraph) else None
        inputs = [upload.add(array) for array in (decode_rows, order.prompt, header.live, order.tiles)]
        if graph_paged is not None:
            counts = upload.add(self.prefill.pack(header.live, order.tiles, paged))
        passes = [(upload.add(places), upload.add(tiles)) for places, tiles in order.prefix_passes]
        # Padded to the header's sizes, so that the head's collectives are the same on every rank.
        sampled = upload.add(order.sampled + [0] * (header.samples - len(order.sampled)))
        scoring = upload.add([part + [0] * (header.scored - len(part)) for part in (order.scored, order.targets)])
        if self._drafter:
            drafting = [*decode_rows.tolist(), *(chunk.row for chunk in work.chunks if chunk.sample)]
            drafting += [0] * (self._settings.padded(max(header.drafting)) - len(drafting))
            ids = following_ids(order, work.chunks, header.tokens)
            draft_inputs = [upload.add(array) for array in (ids, drafting, header.drafting)]
        update_rows = self._rows.stage(work, upload)
        self._uploads.upload(upload)
        update_rows()

        def make_batch(tokens: StepTokens) -> Batch:
            (live, tiles), table = map(upload.view, inputs[2:]), self._rows.progress.page_table.view(-1)
            prefixes = [PrefixPass(table[upload.view(places)], upload.view(tiles)) for places, tiles in passes]
            # A row's queries share their reads of the cache, unless chunks stand among the paged tokens.
            group = header.queries if paged == runs * header.queries else 1
            exact = header.form == Eager(exact_dispatch=True)
            return self._batches.mixed(tokens, live, paged, group, order.expanded, tiles, prefixes, exact)

        def forward() -> dict[str, Tensor]:
            (rows, prompt), batch = map(upload.view, inputs[:2]), None
            if graph_paged is None:
                tokens = lay_out_tokens(rows, prompt, self._rows.progress, StepTokens.empty(rows, header.tokens))
                states = self.model(batch := make_batch(tokens), self.caches)
            else:
                tokens = lay_out_tokens(rows, prompt, self._rows.progress, self.prefill.tokens[header.tokens])
                states = self.prefill.run(header.tokens, upload.view(counts), paged, graph_paged)
            chosen = upload.view(sampled)
            real = chosen[: len(order.sampled)]
            if header.samples:
                self._sample(states[chosen], tokens.rows[real], tokens.positions[real], runs)
            if self._drafter:
                following, rows, live_rows = map(upload.view, draft_inputs)
                following[real] = self._samples[: len(order.sampled), TOKEN]
                ahead = self._drafter.follow(batch or make_batch(tokens), states, following, self.caches[-1])
                if header.samples:
                    self._drafter.draft(ahead[chosen], self._samples, rows, runs, live_rows, self.caches[-1])
            return self._score(states, upload.view(scoring), work.top_logprobs) if header.scored else {}

        return forward

    def _sample(self, states: Tensor, rows: Tensor, positions: Tensor, runs: int) -> None:
        """Sample for `rows`, which start with the queries of `runs` decode rows. Any further `states` are padding."""
        logits = self.model.logits(states, self._logits[: states.shape[0]])
        if count := rows.shape[0]:
            samples, settings = self._samples[:count], self._rows.settings
            sample(logits[:count], rows, positions, settings, samples, runs)
            advance_rows(samples, rows, positions, runs, self._rows.progress, settings)

    def _score(self, states: Tensor, scoring: Tensor, top: int) -> dict[str, Tensor]:
        """`scoring` is [(token, its target), scored tokens]."""
        parts = []
        for tokens, targets in scoring.split(SCORING_ROWS, dim=1):
            logits = self.model.logits(states[tokens], self._logits.new_empty(len(tokens), self._settings.vocab_size))
            logprobs = logits.gather(1, targets[:, None].long())[:, 0] - log_mass(logits)
            parts.append({"logprobs": logprobs} | (_top_logprobs(logits, top) if top else {}))
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
