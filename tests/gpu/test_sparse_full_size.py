"""DeepSeek-V3.2 in FP8 at its full widths, cut to two layers, 32 experts and an eighth of the vocabulary."""

import pytest

from tests.sparse.test_rounding import check_accuracy

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600)]


def test_error_is_at_most_twice_the_reference_s_own_at_five_times_index_topk(tmp_path):
    cut = {"num_hidden_layers": 2, "n_routed_experts": 32, "vocab_size": 16160}
    check_accuracy(tmp_path, cut, 10_000, 240, "cuda", max_running=4, kv_tokens=16384)
