"""For `compile_for`: sparse attention's launches at the published sizes."""

import torch


def compile_sparse(every=False):
    """DeepSeek-V3.2 in FP8 on one of eight ranks. With `every`, also GLM-5 in 16 bits, more heads, FP8 KV and fp32."""
    from latentserve.kernels.cache import EntryShape
    from latentserve.kernels.indexer import IndexRule, prepare_index
    from latentserve.kernels.paged_attention import PagedQueries, paged_attention
    from latentserve.kernels.selection import plan_selected, select_keys

    half = torch.bfloat16
    cases = [(64, 16, half, True, False)]  # index heads, heads, type, FP8 index keys, FP8 latents
    if every:
        cases += [(32, 64, half, False, False), (64, 128, torch.float32, False, False)]
        cases += [(32, heads, half, True, True) for heads in (8, 32, 64)]
    for index_heads, heads, dtype, fp8, fp8_latents in cases:
        ints = torch.zeros(2, dtype=torch.int32)
        gain, cos_sin = torch.zeros(128), torch.zeros(1, 64)
        rule = IndexRule(gain=gain, bias=gain, cos_sin=cos_sin, interleaved=not fp8, power_of_two=fp8)
        keys = EntryShape(1, 128, 0).allocate(64, dtype, ints.device, fp8)
        q = torch.zeros(2, index_heads, 128, dtype=dtype)
        queries = prepare_index(q, q[:, 0], torch.zeros(2, index_heads), rule, ints, ints, keys)
        slots = ints.new_zeros(2, 2048)
        select_keys(queries, keys, PagedQueries(ints, ints, ints.new_zeros(1, 2560), 64, 1), slots)
        q = q.new_zeros(2, heads, 576)
        latents = EntryShape(1, 512, 64).allocate(64, dtype, ints.device, fp8_latents)
        paged_attention(q[..., :512], q[..., 512:], latents, plan_selected(slots, ints, 0), 1.0, q)
