"""The rows of the FP8 gather keep every bit."""

import pytest
import torch

from latentserve.kernels import token_rows
from latentserve.kernels.act_quant import QuantizedActs

from .support import DEVICE, full_size


def random_words(*shape):
    """Many of them are NaN as floats."""
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize(
    ("tokens", "experts", "width", "groups"), [(1, 8, 64, 1), (5, 6, 200, 2), full_size(1001, 256, 7168, 56)]
)
def test_either_form_unpacks_what_the_other_has_packed(tokens, experts, width, groups):
    def fields():
        values = random_words(tokens, width // 4).view(torch.float8_e4m3fn)
        scales = random_words(groups, tokens).view(torch.float32)
        return random_words(tokens, experts).view(torch.float32), QuantizedActs(values, scales)

    def bits(logits, quantized):
        return [each.view(torch.int32).tolist() for each in (logits, *quantized)]

    for pack, unpack in (
        (token_rows.pack_rows_triton, token_rows.unpack_rows_torch),
        (token_rows.pack_rows_torch, token_rows.unpack_rows_triton),
    ):
        sent, came = fields(), fields()
        rows = random_words(tokens, token_rows.RowFormat.of(*sent).words)
        pack(rows, *sent)
        unpack(rows, *came)
        assert bits(*came) == bits(*sent)
