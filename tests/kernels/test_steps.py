"""The kernels at the two ends of a step: laying out tokens, sampling, advancing rows and drafting."""

import itertools
import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from latentserve.kernels import drafts, rows, sampling
from latentserve.kernels.rows import RowProgress
from latentserve.kernels.sampling import KEPT, LOGPROB, TOKEN, SamplingState

from .support import DEVICE, full_size, ints, normal

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on infinities
ADJUSTED, MASKED = sampling.ADJUSTED.value, sampling.MASKED.value
RESCORED, FILTERED = sampling.RESCORED.value, sampling.FILTERED.value
FLAGS = sampling.FLAGS.value


def progress_with(queries, limits=None):
    table = ints(range(16)).view(4, 4)
    table[0] = 0
    return RowProgress(ints([0, 3, 6, 1]), ints(range(10, 10 + 4 * queries)).view(4, queries), table, 4, limits)


def unmarked():
    return SamplingState(normal(4, 6), ints([[0] * 6] * 4), ints([[0] * 32] * 4), normal(4, 32))


@pytest.mark.parametrize("run", [rows.lay_out_tokens_triton, rows.lay_out_tokens_torch])
def test_lay_out_tokens(run):
    step = run(ints([2, 1, 0]), 2, ints([[77, 3, 5]]), progress_with(queries=2), rows.StepTokens.empty(ints([]), 8))
    assert step.ids.tolist() == [14, 15, 12, 13, 0, 0, 77, 0]
    assert step.rows.tolist() == [2, 2, 1, 1, 0, 0, 3, 0]
    assert step.positions.tolist() == [6, 7, 3, 4, 0, 0, 5, 0]
    assert step.slot_mapping.tolist() == [38, 39, 19, 20, 0, 0, 53, 0]
    assert step.seq_lens.tolist() == [7, 8, 4, 5, 0, 0, 6, 0]


@pytest.mark.parametrize("run", [rows.lay_out_tokens_triton, rows.lay_out_tokens_torch])
def test_a_step_may_leave_the_drafts_out(run):
    step = run(ints([2, 1, 0]), 1, ints([[77, 3, 5]]), progress_with(queries=3), rows.StepTokens.empty(ints([]), 5))
    assert step.ids.tolist() == [16, 13, 0, 77, 0]
    assert step.slot_mapping.tolist() == [38, 19, 0, 53, 0]


@pytest.mark.parametrize("run", [rows.lay_out_tokens_triton, rows.lay_out_tokens_torch])
def test_queries_past_a_limit_stand_at_it_and_write_the_null_page(run):
    progress = progress_with(queries=3, limits=ints([1, 5, 6, 6]))
    step = run(ints([1, 2]), 3, ints([[77, 3, 5]]), progress, rows.StepTokens.empty(ints([]), 8))
    assert step.positions.tolist() == [3, 4, 4, 5, 5, 5, 5, 0]
    assert step.slot_mapping.tolist() == [19, 20, 0, 1, 1, 1, 53, 0]
    assert step.seq_lens.tolist() == [4, 5, 5, 6, 6, 6, 6, 0]


@pytest.mark.parametrize("run", [rows.advance_rows_triton, rows.advance_rows_torch])
def test_single_samples_after_the_runs_are_not_held_against_drafts(run):
    progress, settings = progress_with(queries=3), unmarked()
    samples = ints([[token, 0, 9] for token in (14, 6, 7, 17, 20, 21)])  # 17 and 20 equal stale drafts
    run(samples[:5], ints([1, 1, 1, 2, 3]), ints([3, 4, 5, 9, 12]), 1, progress, settings)
    assert samples[:, KEPT].tolist() == [1, 1, 0, 1, 1, 9]
    assert progress.lengths.tolist() == [0, 5, 10, 13]
    assert progress.next_ids[:, 0].tolist() == [10, 6, 17, 20]
    assert settings.token_counts.nonzero().tolist() == [[1, 6], [1, 14], [2, 17], [3, 20]]


@pytest.mark.parametrize("run", [drafts.last_kept_triton, drafts.last_kept_torch])
def test_drafting_starts_from_the_last_kept_sample(run):
    states, samples = normal(10, 40), ints([[0, 0, kept] for kept in (1, 1, 0, 0, 0, 0, 1, 1, 1, 1)])
    picked, positions = run(states, samples, ints([2, 0, 1, 3, 0, 0]), 3, progress_with(queries=3))
    assert picked[[0, 2, 3]].equal(states[[1, 8, 9]]) and not picked[[1, 4, 5]].any()
    assert positions.tolist() == [6, 0, 3, 1, 0, 0]


@pytest.mark.parametrize("run", [drafts.append_drafts_triton, drafts.append_drafts_torch])
def test_a_draft_is_kept_and_laid_out(run):
    progress = progress_with(queries=3, limits=ints([1, 9, 7, 9]))
    step = run(ints([[token, 0, 0] for token in (70, 71, 72)]), ints([2, 0, 1]), 2, progress)
    assert progress.next_ids.tolist() == [[10, 11, 12], [13, 14, 72], [16, 17, 70], [19, 20, 21]]
    assert [part.tolist() for part in step] == [[70, 0, 72], [2, 0, 1], [6, 0, 4], [2, 0, 20], [7, 0, 5]]


@pytest.mark.parametrize("run", [rows.advance_rows_triton, rows.advance_rows_torch])
def test_advance_keeps_samples_up_to_the_first_wrong_draft(run):
    progress, settings = progress_with(queries=3), unmarked()  # row r's drafts are 11 + 3r and 12 + 3r
    samples = ints([[token, 0, 9] for token in (14, 15, 5, 17, 6, 7, 8, 21, 9, 11, 12, 1)])
    run(
        samples,
        ints([1, 2, 3, 0]).repeat_interleave(3),
        ints([3, 4, 5, 6, 7, 8, 1, 2, 3, 0, 0, 0]),
        4,
        progress,
        settings,
    )
    assert samples[:, KEPT].tolist() == [1, 1, 1, 1, 1, 0, 1, 0, 0, 0, 0, 0]
    assert progress.lengths.tolist() == [0, 6, 8, 2]
    assert progress.next_ids[:, 0].tolist() == [10, 5, 6, 8]
    assert settings.token_counts.nonzero().tolist() == [[1, 5], [1, 14], [1, 15], [2, 6], [2, 17], [3, 8]]
    assert settings.token_counts.sum() == 6 * sampling.GENERATED.value


@pytest.mark.parametrize("run", [rows.advance_rows_triton, rows.advance_rows_torch])
def test_a_row_with_a_mask_accepts_no_draft(run):
    progress, settings = progress_with(queries=3), unmarked()
    settings.int_params[:, FLAGS] = ints([0, MASKED, ADJUSTED, MASKED | ADJUSTED])
    samples = ints([[token, 0, 9] for token in (14, 15, 5, 17, 18, 7, 20, 21, 9)])  # every draft is right
    run(samples, ints([1, 2, 3]).repeat_interleave(3), ints([3, 4, 5, 6, 7, 8, 1, 2, 3]), 3, progress, settings)
    assert samples[:, KEPT].tolist() == [1, 0, 0, 1, 1, 1, 1, 0, 0]
    assert progress.lengths.tolist() == [0, 4, 9, 2] and progress.next_ids[:, 0].tolist() == [10, 14, 7, 20]


def settings_for(cases, vocab):
    """One row for each (temperature, top_k, top_p, min_p, adjusted)."""
    float_params = [
        [t, top_p, math.log(min_p) if min_p else -math.inf, 0.3, 0.7, 1.4] for t, _, top_p, min_p, _ in cases
    ]
    int_params = [
        [top_k, 7919 * row - 50_000, -row, row % 2 * 10**6, adjusted, bool(top_k or top_p < 1 or min_p)]
        for row, (_, top_k, top_p, min_p, adjusted) in enumerate(cases)
    ]
    token_counts = torch.randint(16, (len(cases), vocab), dtype=torch.int32, device=DEVICE)
    return SamplingState(
        torch.tensor(float_params, device=DEVICE), ints(int_params), token_counts, normal(len(cases), vocab)
    )


def draw(run, logits, row_numbers, positions, settings):
    out = ints([[-1] * 3] * len(logits))
    run(logits, ints(row_numbers), ints(positions), settings, out)
    return out[:, TOKEN], out[:, LOGPROB].view(torch.float32)


@pytest.mark.parametrize(("vocab", "repeats"), [(50, 2), (9000, 1), full_size(102_400, 4)])
@pytest.mark.parametrize("ties", [False, True])
def test_sampler_picks_the_same_tokens_as_a_sort(vocab, repeats, ties):
    cases = [(0.0, 0, 1.0, 0.0, adjusted) for adjusted in (0, 1)]
    cases += itertools.product([0.7], [0, 2, 20], [1.0, 0.5], [0.0, 0.2], [0, 1])
    cases += [(5.0, 0, 1e-30, 0.0, 0), (2.0, vocab - 1, 1.0, 0.0, 1), (1.0, 0, 1.0, 1.0, 0)]
    logits = normal(len(cases) * repeats, vocab, deviation=2)
    logits = logits.round() if ties else logits
    inputs = logits, list(range(len(cases))) * repeats, range(len(logits)), settings_for(cases, vocab)
    actual, expected = (draw(run, *inputs) for run in (sampling.sample_triton, sampling.sample_torch))
    assert actual[0].tolist() == expected[0].tolist()
    torch.testing.assert_close(actual[1], expected[1], atol=2e-5, rtol=0)


@pytest.mark.parametrize("vocab", [50, pytest.param(9000, marks=pytest.mark.full), full_size(102_400)])
@pytest.mark.parametrize("flags", [RESCORED, RESCORED | FILTERED])
def test_rescored_rows_get_the_logprobs_and_logits_of_a_sort(vocab, flags):
    cases = [(0.0, 0, 1.0, 0.0, 1), (3.0, 0, 1.0, 0.0, 0), (0.7, 20, 1.0, 0.0, 1), (0.7, 0, 0.6, 0.0, 0)]
    cases += [(2.0, 20, 0.8, 0.0, 1), (2.0, 0, 0.9, 0.2, 0), (5.0, 0, 1e-30, 0.0, 0), (2.0, 5, 0.5, 0.0, 0)]
    rows_and_positions, settings = (range(len(cases)),) * 2, settings_for(cases, vocab)
    logits = (2 * normal(len(cases), vocab, deviation=2)).round() / 2  # with ties
    plain, _ = draw(sampling.sample_torch, logits, *rows_and_positions, settings)
    settings.int_params[:-1, FLAGS] |= flags
    actual, expected = logits.clone(), logits.clone()
    tokens, logprobs = draw(sampling.sample_triton, actual, *rows_and_positions, settings)
    _, wanted = draw(sampling.sample_torch, expected, *rows_and_positions, settings)
    assert tokens.equal(plain) and actual[-1].equal(logits[-1])
    torch.testing.assert_close(logprobs, wanted, atol=2e-5, rtol=0)
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)
    assert (logprobs[0] == 0) == bool(flags & FILTERED)


@pytest.mark.parametrize("run", [sampling.sample_triton, sampling.sample_torch])
@pytest.mark.parametrize(("vocab", "allowed"), [(50, 1), (50, 30), (4200, 3), full_size(129_280, 500)])
def test_a_mask_samples_as_if_the_other_logits_were_hopeless(run, vocab, allowed):
    cases = [(0.0, 0, 1.0, 0.0, 0), (0.0, 0, 1.0, 0.0, 1), (3.0, 0, 1.0, 0.0, 0), (2.0, 0, 1.0, 0.2, 0)]
    cases += [(2.0, 2, 1.0, 0.0, 0), (2.0, 40, 1.0, 0.0, 1), (2.0, 0, 0.5, 0.0, 0), (2.0, 20, 0.7, 0.01, 1)]
    count, logits, plain = len(cases), normal(len(cases), vocab, deviation=2), settings_for(cases, vocab)
    plain.int_params[:, sampling.FIRST_STOP_POSITION.value] = 0  # a row with a mask may always stop
    bits = np.zeros((count, -(-vocab // 32) * 32), bool)
    for row in range(count):  # the last token and a word's sign bit have their turn
        bits[row, [vocab - 1 if row % 2 else 31, *random.Random(row).sample(range(vocab), allowed - 1)]] = True
    masks = ints(np.packbits(bits, axis=1, bitorder="little").view(np.int32).tolist())
    masked = replace(plain, int_params=plain.int_params.clone(), masks=masks)
    masked.int_params[1:, FLAGS] |= MASKED
    bits[0] = True  # without the flag, a row's old mask counts for nothing
    lowered = logits.masked_fill(~torch.tensor(bits[:, :vocab], device=DEVICE), -1e4)
    tokens, logprobs = draw(run, logits, range(count), range(count), masked)
    assert tokens.tolist() == draw(sampling.sample_torch, lowered, range(count), range(count), plain)[0].tolist()
    torch.testing.assert_close(logprobs, logits.log_softmax(1)[range(count), tokens], atol=2e-5, rtol=0)


@pytest.mark.parametrize("run", [sampling.sample_triton, sampling.sample_torch])
def test_a_query_is_penalised_for_the_drafts_before_it(run):
    settings = replace(settings_for([(0.0, 0, 1.0, 0.0, 1)] * 2, 50), next_ids=ints([[8, 7, 7, 8], [7, 7, 7, 7]]))
    settings.token_counts.zero_()
    settings.bias.zero_()
    logits, out = torch.zeros(6, 50, device=DEVICE), ints([[-1] * 3] * 6)
    logits[:, 7:10] = logits.new_tensor([7.0, 3.9, 3.0])  # 7 scores 4.0 after one use and 3.7 after two
    run(logits, ints([0, 0, 0, 0, 1, 1]), ints([0] * 6), settings, out, 1)
    assert out[:, TOKEN].tolist() == [7, 7, 8, 7, 7, 7]
    logits[:, 8] = 4.1
    run(logits, ints([0, 0, 0, 0, 1, 1]), ints([0] * 6), settings, out, 1)
    assert out[:, TOKEN].tolist() == [7, 8, 8, 7, 7, 7]


def test_nan_logits_give_a_token_of_the_vocabulary():
    cases = [(0.0, 0, 1.0, 0.0, 0), (1.0, 5, 0.5, 0.1, 1), (1.0, 5, 0.5, 0.1, RESCORED | FILTERED)]
    logits = normal(3, 70) * torch.nan
    tokens, logprobs = draw(sampling.sample_triton, logits, range(3), [0] * 3, settings_for(cases, 70))
    assert all(0 <= token < 70 for token in tokens.tolist()) and logprobs.isnan().all()


@pytest.mark.parametrize(("run", "draws"), [(sampling.sample_torch, 4000), full_size(sampling.sample_triton, 400_000)])
@pytest.mark.parametrize("top_p", [1.0, 0.8])
def test_frequencies_over_many_positions(run, draws, top_p):
    logits = normal(1, 200).sort(descending=True).values
    settings = settings_for([(1.0, 0, top_p, 0.0, 0)], 200)
    tokens, _ = draw(run, logits.repeat(draws, 1), [0] * draws, range(draws), settings)
    mass = logits[0].double().softmax(0)
    mass = mass[mass.cumsum(0) - mass < top_p]
    counts, expected = tokens.bincount(minlength=len(mass)), draws * mass / mass.sum()
    assert len(counts) == len(mass)
    assert ((counts - expected) ** 2 / expected).sum() < len(mass) + 5 * math.sqrt(2 * len(mass))
