"""DeepSeek-V3.2 in block FP8, in plain torch, with the roundings that its authors describe."""

import math

import torch
import torch.nn.functional as F

from tests.gpu.layer_by_layer import Reference


def rounded(x):
    """To e4m3, with a power of two as the scale of each 128 values."""
    groups = x.float().unflatten(-1, (-1, 128))
    step = (groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448).log2().ceil().exp2()
    return ((groups / step).to(torch.float8_e4m3fn).float() * step).flatten(-2)


def hadamard(device):
    matrix = torch.ones(1, 1, device=device)
    for _ in range(7):
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
    return matrix / 128**0.5


class SparseReference(Reference):
    def linear(self, x, name, round_input=True):
        return super().linear(rounded(x) if round_input else x, name, round_input=False)

    def index_vectors(self, x):
        """x is [batch, tokens, heads, 128]."""
        pairs = torch.arange(64, device=x.device).view(2, 32).T.flatten()  # half-split
        x[..., pairs] = self.rope(x[..., pairs])
        return rounded((x.float() @ hadamard(x.device)).to(x.dtype))

    def selected(self, x, q_latent, name):
        """[batch, tokens, keys]: whether a token attends to a key."""
        norm = (self.tensor(f"{name}.k_norm.{part}") for part in ("weight", "bias"))
        keys = F.layer_norm(self.linear(x, f"{name}.wk").float(), (128,), *norm, 1e-6).to(x.dtype)
        keys = self.index_vectors(keys[:, :, None])[:, :, 0]
        queries = self.index_vectors(self.linear(q_latent, f"{name}.wq_b").unflatten(-1, (-1, 128)))
        weights = x.float() @ self.tensor(f"{name}.weights_proj.weight").T
        scores = sum(
            w[..., None] * (q @ keys.mT).relu() for q, w in zip(queries.unbind(2), weights.unbind(2), strict=True)
        )
        seen = torch.ones_like(scores, dtype=torch.bool).tril()
        best = scores.masked_fill(~seen, -math.inf).topk(min(self.config["index_topk"], x.shape[1])).indices
        return seen & torch.zeros_like(seen).scatter(2, best, True)

    def attention(self, x, name):
        q_latent = self.norm(self.linear(x, f"{name}.q_a_proj"), f"{name}.q_a_layernorm")
        q = self.linear(q_latent, f"{name}.q_b_proj").unflatten(-1, (-1, 192))
        latent, k_rope = self.linear(x, f"{name}.kv_a_proj_with_mqa").split([512, 64], dim=-1)
        both = self.linear(self.norm(latent, f"{name}.kv_a_layernorm"), f"{name}.kv_b_proj", round_input=False)
        k, v = both.unflatten(-1, (-1, 256)).chunk(2, dim=-1)
        q = torch.cat([q[..., :128], self.rope(q[..., 128:])], dim=-1)
        k = torch.cat([k, self.rope(k_rope[:, :, None]).expand(-1, -1, k.shape[2], -1)], dim=-1)
        scale = 192**-0.5 * (1 + 0.1 * math.log(40)) ** 2
        mask = self.selected(x, q_latent, f"{name}.indexer")
        heads = zip(q.unbind(2), k.unbind(2), v.unbind(2), strict=True)
        mixed = [F.scaled_dot_product_attention(*head, attn_mask=mask, scale=scale) for head in heads]
        return self.linear(torch.cat(mixed, dim=-1), f"{name}.o_proj")


class Windowed(SparseReference):
    """A planted fault: it selects the latest keys, whatever their scores."""

    def selected(self, x, q_latent, name):
        return x.new_ones(x.shape[1], x.shape[1], dtype=torch.bool).tril().triu(1 - self.config["index_topk"])


def error_ratios(folder, ids, logprobs, prompt_tokens, device):
    """For the engine's `logprobs` [1, length - 1] of `ids`: their mean error over that of the reference in bf16.

    The keys are (who, phase). "windowed" is the planted fault, in bf16.
    """
    exact, in_bf16 = (SparseReference(folder, dtype, device) for dtype in (torch.float32, torch.bfloat16))
    windowed = Windowed(folder, torch.bfloat16, device)
    first = exact.config["index_topk"]  # earlier tokens attend to all their keys
    exact, in_bf16, windowed = (reference.logprobs([ids])[0] for reference in (exact, in_bf16, windowed))
    return {
        (who, phase): ((theirs - exact)[:, part].abs().mean() / (in_bf16 - exact)[:, part].abs().mean()).item()
        for who, theirs in (("engine", logprobs), ("windowed", windowed))
        for phase, part in (("prefill", slice(first, prompt_tokens - 1)), ("decode", slice(prompt_tokens, None)))
    }
