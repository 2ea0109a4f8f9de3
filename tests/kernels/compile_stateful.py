"""For `compile_for`: the launches of DeepSeek-V4 and GLM-5.3-Flash at the published sizes."""

import torch


def compile_stateful(every=False):
    """On one of four and of eight ranks. Then on a lone rank with FP8 KV, and with `every` in fp32."""
    from latentserve.kernels import delta_rule, hyper, kda_terms, pooling, rope, states, window_attention
    from latentserve.kernels.cache import EntryShape
    from latentserve.kernels.history import remember
    from latentserve.kernels.norm import Norm
    from latentserve.kernels.paged_attention import PagedQueries

    from .steps import cos_sin, history_of
    from .test_compressed import mixed_norm
    from .test_states import kda_rule

    ints = torch.zeros(4, 6, dtype=torch.int32)
    states.begin_runs(ints, ints[0], ints[:, 0])
    states.copy_states(ints, ints)
    plan = PagedQueries(ints[0], ints[0], ints, 32, 1)
    pooling.list_pooled(ints.new_zeros(1, 512), plan, 4, ints.new_zeros(1, 2051))
    angles = cos_sin(1, 64)
    cases = [(torch.bfloat16, 16, False), (torch.bfloat16, 64, True), (torch.float32, 64, False)]
    for dtype, heads, fp8 in cases if every else cases[:2]:
        x = torch.zeros(3, 4096, dtype=dtype)
        _, streams = hyper.hyper_norm(x, hyper.Streams(None), mixed_norm(4, 4096, dtype, last=False))
        hyper.hyper_norm(x, streams, mixed_norm(4, 4096, dtype, last=True))

        cache = EntryShape(1, 512, 0).allocate(32, dtype, x.device, fp8)
        members, _ = history_of([(0, 1)], 8, 2048)
        norm = Norm(torch.zeros(512), 1e-6)
        rule = pooling.PoolRule(position_bias=torch.zeros(4, 1024), overlaps=True, norm=norm, cos_sin=angles)
        pooling.pool(members, rule, ints[0], cache)
        keys, _ = history_of([(0, 1)], 129, 512, dtype)
        q = rope.norm_rotate(x.new_zeros(3, heads, 512), None, 1e-6, angles, ints[0])
        rule = window_attention.WindowRule(window=128, sinks=torch.zeros(heads), cos_sin=angles, batch_invariant=fp8)
        window_attention.window_attention(q, keys, rule, cache, plan, q)
        remember(keys)

        inputs, _ = history_of([(0, 1)], 4, 3 * 1024, dtype)
        terms = kda_terms.kda_terms(inputs, x[:, :1024], x[:, :8], kda_rule(8, 128, -5.0)).flatten(1)
        terms = inputs._replace(values=terms, ring=terms[:, None])
        mixed = delta_rule.delta_rule(
            terms, torch.zeros(2, 8, 128, 128), states.Runs(ints, ints), dtype == torch.float32
        )
        kda_terms.gated_norm(mixed, x[:, :1024], Norm(x[0, :128], 1e-5), inputs, terms)
