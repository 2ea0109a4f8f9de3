"""A call of each peer kernel on data that can be drawn anew in place, and what plain torch makes of the same."""

import functools

import torch

from latentserve.kernels.act_quant import ActQuant, QuantizedActs, dequantize_activations
from latentserve.kernels.norm import AddNorm, Norm, norm_torch
from latentserve.kernels.peer.gather import RoutedTokens, all_gather, dispatch
from latentserve.kernels.peer.reduce import all_reduce, combine, reduce_scatter, reduce_scatter_norm

PICKS = 3
EXPERTS_A_RANK = 5
UNTOUCHED = 99.0
INT8 = ActQuant(torch.int8, group=32)


def in_rank_order(terms):
    return functools.reduce(torch.add, terms.float()).to(terms.dtype)


class Round:
    """It holds every rank's inputs."""

    def __init__(self, ranks, width, tokens, dtype, device, tp=1):
        self.ranks, self.tokens, self.tp = ranks, tokens, tp
        self.x = torch.zeros(ranks, ranks * tokens, width, dtype=dtype, device=device)
        self.residual = torch.zeros_like(self.x[0, :tokens])
        self.norm = Norm(torch.linspace(0.5, 1.5, width, device=device).to(dtype), 1e-6)
        self.live = torch.zeros(ranks // tp, dtype=torch.int32, device=device)
        self.ids = torch.zeros(ranks, tokens, PICKS, dtype=torch.int32, device=device)
        self.weights = torch.zeros(ranks, tokens, PICKS, device=device)
        self.bytes = torch.zeros(ranks, tokens, width, dtype=torch.int8, device=device)
        self.scales = torch.zeros(ranks, -(-width // 32), tokens, device=device)
        first = EXPERTS_A_RANK * torch.arange(ranks, dtype=torch.int32, device=device)
        self.held = torch.stack([first, first + EXPERTS_A_RANK], 1)

    def draw(self, whole):
        for values in (self.x, self.residual, self.weights, self.bytes, self.scales):
            values.random_(-4, 5)
        if not whole:  # whole numbers have one sum in any order, NCCL's too; these show the order
            self.x.normal_()
        self.live.random_(0, self.tp * self.tokens + 1)
        self.ids.random_(-2, EXPERTS_A_RANK * self.ranks)

    def run(self, boxes, between=lambda: None):
        """The results that must be exact, and the norms with their quantised forms."""
        rank, tokens = boxes.rank, self.tokens
        x, own = self.x[rank], self.x[rank, :tokens]
        then = AddNorm(self.residual, self.norm, 2.0, INT8)
        gathered, packed, summed = (torch.full_like(each, UNTOUCHED) for each in (x, x, own))
        routed = RoutedTokens(self.ids[rank], self.weights[rank], self.bytes[rank], self.scales[rank])
        results = []
        for call in (
            lambda: all_reduce(boxes, own, then, two_shot=False),
            lambda: all_reduce(boxes, own, then, two_shot=True),
            lambda: reduce_scatter_norm(boxes, x, self.live, then),
            lambda: all_gather(boxes, own, self.live, gathered),
            lambda: all_gather(boxes, own, self.live, packed, packed=True),
            lambda: reduce_scatter(boxes, x, self.live, summed, packed=True),
            lambda: dispatch(boxes, routed, self.held),
            lambda: combine(boxes, x, results[-1][1]),
        ):
            between()
            results.append(call())
        norms, (came, _), combined = results[:3], *results[-2:]
        came = came._replace(values=came.values * (came.ids >= 0).any(1, keepdim=True))  # the others are undefined
        return [*(normed.residual for normed in norms), gathered, packed, summed, *came, combined], norms

    def expected(self):
        """Each exact result, as [ranks, ...]. It never waits for the device, so a graph can hold it."""
        ranks, tokens, x = self.ranks, self.tokens, self.x
        is_live = (torch.arange(self.tp * tokens, device=x.device) < self.live[:, None]).view(ranks, tokens, 1)
        everything = (self.residual + 2 * in_rank_order(x[:, :tokens])).expand(ranks, -1, -1)
        sums = in_rank_order(x)
        scattered = self.residual + 2 * sums.unflatten(0, (ranks, -1)) * is_live
        gathered = (x[:, :tokens] * is_live).flatten(0, 1)
        order = (~is_live).flatten().argsort(stable=True)
        packed = torch.where(is_live.flatten()[order, None], gathered[order], UNTOUCHED)
        counts = is_live.sum(1)
        summed = sums[counts.cumsum(0) - counts + torch.arange(tokens, device=x.device)] * is_live
        holder = torch.arange(ranks, device=x.device)[:, None, None, None]
        came = (self.ids // EXPERTS_A_RANK == holder).any(3, keepdim=True)  # [to, from, tokens, 1]
        arrived = [torch.where(came, self.ids, -1), self.weights * came, self.bytes * came]
        scales = (self.scales.transpose(1, 2) * came).flatten(1, 2).transpose(1, 2)
        combined = in_rank_order(x.unflatten(1, (ranks, -1)) * came)
        gathers = [each.expand(ranks, -1, -1) for each in (gathered, packed)]
        arrived = [each.flatten(1, 2) for each in arrived]
        return [everything, everything, scattered, *gathers, summed, *arrived, scales, combined]

    def errors(self, outputs, first=0):
        """[checks]: whether each fails for any of the ranks from `first` on, whose `run` gave `outputs`."""
        exact, norms = (zip(*part, strict=True) for part in zip(*outputs, strict=True))
        wrong = [
            (torch.stack(actual) != expected[first : first + len(outputs)]).any()
            for actual, expected in zip(exact, self.expected(), strict=True)
        ]
        for kind, by_rank in enumerate(norms):
            values = torch.cat([normed.values for normed in by_rank]).float()
            reference = norm_torch(torch.cat([normed.residual for normed in by_rank]), self.norm)
            wrong.append(~((values - reference).abs() <= values.abs() / 100).all())
            narrow, scales = zip(*(normed.quantized for normed in by_rank), strict=True)
            widened = dequantize_activations(QuantizedActs(torch.cat(narrow), torch.cat(scales, 1)), INT8)
            wrong.append(~((widened - values).abs() <= values.abs().amax(1, keepdim=True) / 250).all())
            if kind < 2:  # after an all-reduce the ranks are bitwise equal
                both = torch.cat([values, widened], 1).unflatten(0, (len(outputs), -1))
                wrong.append((both != both[0]).any())
        return torch.stack(wrong)
