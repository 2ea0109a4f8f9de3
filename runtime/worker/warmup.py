"""Made-up steps on the null page, which meet every kernel variant and the peak of memory before a request does."""

from latentserve.params import SamplingParams
from latentserve.runtime.messages import (
    Admission,
    Chunk,
    DecodeGraph,
    Eager,
    Header,
    Plan,
    PrefillGraph,
    StepForm,
    Work,
    mask_words,
)
from latentserve.runtime.settings import Settings
from latentserve.runtime.step_forms import SHORT_EXTENSION, graph_paged_tokens, graph_rows, most_paged_tokens, packs

from .sampler import SCORING_ROWS

WARM_EAGER = Eager(exact_dispatch=False)


def _header(
    settings: Settings,
    form: StepForm,
    *,
    tokens: int,
    samples: int,
    sampling_rows: int,
    scored: int = 0,
    prefills: bool = True,
) -> Header:
    """A graph's tokens are all padding, but for one that gives packed collectives something to move."""
    replicas = settings.layout.dp
    real = isinstance(form, Eager)
    packed = prefills and packs(settings)
    return Header(
        step=0,
        form=form,
        num_tokens=settings.padded(tokens),
        live=[tokens if real else int(packed)] * replicas,
        packed=packed,
        num_logits=samples,
        num_scored=scored,
        queries=form.queries if isinstance(form, DecodeGraph) else settings.queries,
        drafting=[sampling_rows if real else 0] * replicas if settings.draft_tokens else [],
    )


def prefill_plan(settings: Settings, tokens: int, *, prefix: int, chunk_size: int, score: bool = True) -> Plan:
    """Chunks that each follow `prefix` cached tokens, under every sampling feature."""
    context = settings.max_model_len
    chunks: list[Chunk] = []
    for first in range(0, tokens, chunk_size):
        ids = [token % settings.vocab_size for token in range(first, min(first + chunk_size, tokens))]
        chunks.append(
            Chunk(
                row=1,
                start=min(prefix, context - len(ids)),
                tokens=ids,
                sample=len(chunks) < settings.max_running,
                targets=ids[:SCORING_ROWS] if score and not chunks else [],
            )
        )
    params = SamplingParams(max_tokens=context, top_p=0.9, min_tokens=1, stop_token_ids=[0])
    work = Work(
        admissions=[Admission(row=1, params=params, seed=0, prompt_length=1, history=[], masked=True)],
        block_table_changes=[1, 0, 0],
        chunks=chunks,
        top_logprobs=1,
        state_saves={0: (1, 0)},
        masks={1: b"\xff" * 4 * mask_words(settings.vocab_size)},
    )
    samples = sum(chunk.sample for chunk in chunks)
    scored = len(chunks[0].targets)
    return Plan(
        _header(settings, WARM_EAGER, tokens=tokens, samples=samples, sampling_rows=samples, scored=scored), work
    )


def decode_plan(settings: Settings, rows: int) -> Plan:
    tokens = rows * settings.queries
    header = _header(settings, WARM_EAGER, tokens=tokens, samples=tokens, sampling_rows=rows, prefills=False)
    return Plan(header, Work(decode_rows=bytes(4 * rows), top_logprobs=1))


def graph_plans(settings: Settings) -> list[Plan]:
    """One for each CUDA graph, largest first, so that the others fit into its memory."""
    headers = []
    for size in reversed(settings.graph_tokens):
        tokens = settings.padded(size)
        for paged in (graph_paged_tokens(tokens, settings), 0):
            headers.append(_header(settings, PrefillGraph(tokens, paged), tokens=tokens, samples=0, sampling_rows=0))
    for queries in sorted({settings.queries, 1}, reverse=True):
        for rows in reversed(graph_rows(queries, settings)):
            tokens = rows * queries
            form = DecodeGraph(rows, queries)
            headers.append(_header(settings, form, tokens=tokens, samples=tokens, sampling_rows=rows, prefills=False))
    return [Plan(header, Work()) for header in headers]


def warmup_plans(settings: Settings, prefix_pass_tokens: int = 0) -> list[Plan]:
    """Largest first. The CPU has nothing to compile, and needs only to see that a step runs."""
    most = settings.max_step_tokens
    longest = max(1, settings.max_model_len // 2)
    if settings.device == "cpu":
        return [prefill_plan(settings, min(4, most), prefix=0, chunk_size=longest)]
    plans = [
        prefill_plan(settings, most, prefix=prefix_pass_tokens, chunk_size=min(longest, -(-most // 2))),  # fills a pass
        prefill_plan(settings, min(most, longest, SHORT_EXTENSION + 1), prefix=4096, chunk_size=longest),  # split-KV
        decode_plan(settings, settings.max_running),
    ]
    # Paged attention has variants by its number of tokens, and by whether they are a row's queries or a chunk's.
    paged = most_paged_tokens(settings)
    sizes = [paged, *(1 << power for power in reversed(range(10, (paged - 1).bit_length()))), 16, 2, 1]
    plans += [prefill_plan(settings, min(most, tokens), prefix=1, chunk_size=1) for tokens in sizes]
    plans += [decode_plan(settings, rows) for rows in (64, 32, 16, 8, 4, 2, 1) if rows < settings.max_running]
    # GEMMs pick their tiles by the step's tokens, and each choice holds over at least a doubling.
    doublings = [1 << power for power in reversed(range((most - 1).bit_length()))]
    plans += [prefill_plan(settings, tokens, prefix=1, chunk_size=longest) for tokens in doublings]
    plans.append(prefill_plan(settings, min(most, 2), prefix=0, chunk_size=longest))
    return plans + graph_plans(settings)
