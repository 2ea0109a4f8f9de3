"""The sum over ranks, the residual, the norm and the quantisation are one launch."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from latentserve.kernels.act_quant import ActQuant
from latentserve.kernels.norm import AddNorm, Norm
from latentserve.kernels.peer import reduce
from latentserve.kernels.peer.mailboxes import Mailboxes, buffer_bytes
from latentserve.parallel.collectives import Scope
from latentserve.parallel.layout import Layout
from latentserve.parallel.one_rank import OneRankCollectives
from latentserve.parallel.peer import Operation, PeerCollectives, Peers

RANKS, LANES, WIDTH = 8, 2, 256


class NoArithmetic(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator.is_view or "empty" in operator.name(), operator
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("tokens", [1, 64])
@pytest.mark.parametrize("layout", [Layout(tp=RANKS), Layout(dp=RANKS, ep=RANKS)], ids=str)
def test_one_kernel_and_no_work_by_torch(layout, tokens):
    buffer = torch.zeros(buffer_bytes(RANKS, LANES, 4 * WIDTH), dtype=torch.uint8)
    peers = Peers(Mailboxes.over(buffer, [0] * RANKS, 0, LANES, 4 * WIDTH, 1), dict.fromkeys(Operation, tokens))
    collectives = PeerCollectives(OneRankCollectives(layout), {Scope.WORLD: peers})
    partial, live = torch.ones(layout.dp * tokens, WIDTH), torch.full((layout.dp,), tokens)
    fp8 = ActQuant(torch.float8_e4m3fn, group=128)
    then = AddNorm(torch.ones(tokens, WIDTH), Norm(torch.ones(WIDTH), 1e-6), act_quant=fp8)
    with mock.patch.object(reduce, "launch") as launch, NoArithmetic():
        normed = collectives.reduce_add_norm(partial, Scope.WORLD, live, then)
    assert launch.call_count == 1
    outputs = [launch.call_args.kwargs[name].data_ptr() for name in ("normed", "new_residual", "quantized")]
    assert outputs == [each.data_ptr() for each in (normed.values, normed.residual, normed.quantized.values)]
