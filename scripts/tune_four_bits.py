"""Times Kimi-K2.5's INT4 experts at tp 8 under other tiles than those of `four_bit_gemm.choose_tile`. Needs a GPU.

usage: python scripts/tune_four_bits.py
"""

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch

from latentserve.kernels import four_bit_gemm
from latentserve.kernels.backend import compiling
from latentserve.kernels.gemm_tiles import GemmTile
from latentserve.launch.tools.bench.kernels import KIMI_TP8, expert_cases, seconds_of

# (m, n, k, warps, stages), and the module's constants to change
FEW_TOKENS = [
    ((8, 64, 256, 4, 4), {}),
    ((8, 64, 256, 4, 4), {"MOST_SPLITS": 4, "MOST_BLOCKS": 2}),
    ((8, 64, 256, 4, 4), {"PROGRAMS_PER_SM": 2, "MOST_BLOCKS": 16}),
    ((8, 64, 256, 4, 3), {}),
    ((8, 64, 256, 4, 6), {}),
    ((8, 64, 128, 4, 5), {"PROGRAMS_PER_SM": 4}),
    ((8, 64, 512, 4, 3), {"PROGRAMS_PER_SM": 2}),
    ((8, 128, 256, 4, 3), {"PROGRAMS_PER_SM": 2}),
    ((8, 128, 256, 8, 4), {"PROGRAMS_PER_SM": 2}),
    ((16, 64, 256, 4, 4), {}),
]
MANY_TOKENS = [
    ((128, 128, 128, 8, 3), {}),
    ((128, 128, 64, 4, 4), {}),
    ((128, 256, 64, 8, 4), {}),
    ((64, 128, 128, 4, 3), {}),
    ((64, 64, 256, 4, 3), {}),
]


@contextlib.contextmanager
def variant(tile: tuple[int, int, int, int, int], constants: dict[str, int]) -> Iterator[None]:
    with mock.patch.multiple(four_bit_gemm, choose_tile=lambda *_, **__: GemmTile(*tile), **constants):
        yield


def main() -> None:
    *few, many = expert_cases(KIMI_TP8, "int4")
    groups = [(few, FEW_TOKENS), ([many], MANY_TOKENS)]
    with compiling():
        for cases, variants in groups:
            for each in variants:
                with variant(*each):
                    for case in cases:
                        case.run(0)
    for cases, variants in groups:
        print("us:", "; ".join(case.name for case in cases))
        for each in variants:
            with variant(*each):
                print(*(f"{1e6 * seconds_of(case.run):8.1f}" for case in cases), *each, flush=True)


if __name__ == "__main__":
    with torch.device("cuda"):
        main()
