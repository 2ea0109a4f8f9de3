"""Which shard of the model each rank holds. Arithmetic only."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal


def shard_range(total: int, parts: int, index: int, unit: int = 1) -> range:
    """Shard `index` of `total` things, split as evenly as whole units allow."""
    if total % unit or total // unit < parts:
        unit = 1
    share, extra = divmod(total // unit, parts)
    start = index * share + min(index, extra)
    return range(start * unit, (start + share + (index < extra)) * unit)


def shard_width(total: int, parts: int, index: int, block: int) -> range:
    """An MLP's width, in whole quantisation blocks (the last may be short), or fractions if there are too few."""
    if not block:
        return shard_range(total, parts, index, unit=16)
    while block > 1 and -(-total // block) < parts:
        block //= 2
    blocks = shard_range(-(-total // block), parts, index)
    return range(blocks.start * block, min(blocks.stop * block, total))


@dataclass(frozen=True)
class Layout:
    """Rank r is rank r % tp of attention replica r // tp, and belongs to expert group r // expert_tp.

    The fields but `rank` are the engine's options of the same names.
    """

    tp: int = 1
    dp: int = 1
    ep: int = 1
    _: KW_ONLY
    rank: int = 0
    moe_dispatch: Literal["gather", "all-to-all"] = "gather"
    dense_tp: Literal[1] | None = None  # 1: every rank holds the dense MLPs whole
    redundant_experts: int = 0  # a layer's physical experts less its logical ones

    def of_rank(self, rank: int) -> "Layout":
        return replace(self, rank=rank)

    @property
    def world(self) -> int:
        return self.tp * self.dp

    @property
    def sequence_parallel(self) -> bool:
        """Whether each token of the residual stream lives on one rank. Otherwise all ranks have all tokens."""
        return self.dp > 1 or (self.tp > 1 and (self.moe_dispatch == "all-to-all" or self.dense_tp == 1))

    @property
    def replica(self) -> int:
        return self.rank // self.tp

    @property
    def tp_rank(self) -> int:
        return self.rank % self.tp

    @property
    def expert_tp(self) -> int:
        """The ranks that split each expert's width."""
        return self.world // self.ep

    @property
    def ep_rank(self) -> int:
        return self.rank // self.expert_tp

    def heads(self, heads: int, kv_heads: int) -> tuple[range, range]:
        """This rank's (query heads, KV heads). With more ranks than KV heads, ranks share one."""
        sharing = heads // kv_heads
        if self.tp <= kv_heads:
            held = shard_range(kv_heads, self.tp, self.tp_rank)
            return range(held.start * sharing, held.stop * sharing), held
        kv_head = next(head for head in range(kv_heads) if self.tp_rank in shard_range(self.tp, kv_heads, head))
        peers = shard_range(self.tp, kv_heads, kv_head)
        mine = shard_range(sharing, len(peers), self.tp_rank - peers.start)
        return range(kv_head * sharing + mine.start, kv_head * sharing + mine.stop), range(kv_head, kv_head + 1)

    def vocabulary(self, size: int) -> range:
        return shard_range(size, self.tp, self.tp_rank, unit=16)

    def mlp_width(self, width: int, block: int = 0) -> range:
        return shard_width(width, self.world, self.rank, block)

    def experts(self, count: int) -> range:
        """This rank's physical experts, in a layer with `count` logical ones."""
        return shard_range(count + self.redundant_experts, self.ep, self.ep_rank)

    def expert_width(self, width: int, block: int = 0) -> range:
        return shard_width(width, self.expert_tp, self.rank % self.expert_tp, block)

    def problem(self, heads: int, experts: int, narrowest: int) -> str | None:
        """Why a model with these sizes cannot run in this layout. A dense model has 0 `experts` and ignores ep."""
        if self.tp > heads:
            return f"tp {self.tp} is more than the model's {heads} attention heads"
        if self.world % self.ep:
            return f"ep {self.ep} does not divide tp x dp = {self.world}"
        if 0 < experts < self.ep:
            return f"ep {self.ep} is more than the model's {experts} routed experts"
        if self.moe_dispatch == "all-to-all" and (self.ep == 1 or not experts):
            return "--moe-dispatch all-to-all needs a model with experts, and ep 2 or more"
        if self.redundant_experts > (most := experts * (self.ep - 1)):
            return f"--redundant-experts {self.redundant_experts} is more than the {most} that ep {self.ep} can use"
        if self.world > narrowest:
            return f"{self.world} ranks are more than the model's narrowest MLP is wide ({narrowest})"
        return None

    def __str__(self) -> str:
        return f"--tp {self.tp} --dp {self.dp} --ep {self.ep}"


def layouts_of(world: int) -> list[Layout]:
    divisors = [n for n in range(1, world + 1) if world % n == 0]
    return [Layout(tp, world // tp, ep) for tp in reversed(divisors) for ep in divisors]
