"""What every process of one engine is told at its start. The launcher has checked all of it."""

import math
from pathlib import Path
from typing import Any, Literal

import msgspec

from latentserve.parallel.layout import Layout


class HttpSettings(msgspec.Struct, frozen=True, kw_only=True):
    host: str
    port: int
    api_key: str | None
    model_name: str
    other_names: list[str] = []  # that the model also answers to
    allow_admin: bool = False  # by the flag alone: unlike an `Engine`'s private socket, a port is open to others


class NodeSettings(msgspec.Struct, frozen=True, kw_only=True):
    """For an engine with several launchers: what differs between them."""

    workers: int  # of all launchers that use this machine's GPUs
    first_rank: int  # the rank that runs on GPU 0
    share_gpu: bool = False
    interface: str = "lo"  # that leads to the other nodes
    listen_host: str | None = None  # where the scheduler also listens, for workers on other machines
    steps_address: str | None = None  # this and the next: the first launcher's, if they are not in `private_dir`
    rendezvous: str | None = None


class Reload(msgspec.Struct, frozen=True):
    """The last update of the weights, for new workers to repeat."""

    folder: str
    version: str
    stamps: dict[str, tuple[int, int, int]]  # of its files, when it was read


class RoutingShape(msgspec.Struct, frozen=True, kw_only=True):
    """Of one token's routed experts."""

    moe_layers: list[int]  # their numbers among `all_layers`
    all_layers: int
    top_k: int
    dtype: Literal["uint8", "int16"]

    @property
    def token_bytes(self) -> int:
        return len(self.moe_layers) * self.top_k * (1 if self.dtype == "uint8" else 2)


class StateSlots(msgspec.Struct, frozen=True, kw_only=True):
    """A rank's memory for per-request state, such as windows. Start-up chooses it, so it is no setting."""

    rows: int  # the most requests that a replica runs
    snapshots: int  # for the prefix cache
    slot_bytes: int

    @property
    def bytes(self) -> int:
        return (1 + self.rows + self.snapshots) * self.slot_bytes


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    model: str  # as the user named it
    folder: str
    revision: str | None = None
    download_dir: str | None = None
    tokenizer_folder: str | None = None  # if it is not `folder`
    hf_overrides: dict[str, Any] = {}  # of config.json's keys
    vocab_size: int
    hidden_size: int = 0
    routes_by_id: bool = False  # so a prompt cannot be given as embeddings
    layout: Layout  # rank 0's
    one_rank: bool = False  # for a benchmark: rank 0 runs alone, and stubs stand in for its collectives
    collectives: Literal["auto", "nccl", "peer"] = "nccl"
    overlap_tokens: int = 0  # two-batch overlap splits steps from this size on; 0 for none
    step_timeout: float = 600
    load_format: Literal["auto", "dummy"] = "auto"
    device: str
    dtype: str
    quantize: bool = False  # to FP8, at load
    fp8_cache: bool = False
    trust_remote_code: bool = False
    gpus: int  # of this machine; its workers take them in turn
    memory_fraction: float
    endpoint: str
    private_dir: str  # only this user can reach the sockets in it
    max_model_len: int
    max_running: int  # this and the next three are per replica
    max_step_tokens: int
    kv_tokens: int | None
    page_size: int
    prefix_cache: bool
    graph_rows: list[int]  # the decode batch sizes that have a CUDA graph, ascending
    graph_tokens: list[int] = []  # and the sizes of a step with prompt chunks
    draft_tokens: int = 0
    always_draft_rows: int = 16  # a replica's batch above which steps may do without drafts
    deterministic: bool = False
    routed_experts: RoutingShape | None = None  # with --return-routed-experts
    max_queue: int = 65536  # one client's open samples
    restarts: int = 0  # of the workers, so far
    reload: Reload | None = None
    allow_admin: bool = False
    chat_template: str | None = None  # a file that replaces the checkpoint's
    split_special_tokens: bool = False  # their spellings in a chat's messages and tools stay text
    ignore_fields: list[str] = []  # of a request's body: dropped, not refused
    http: HttpSettings | None = None
    insecure: bool = False
    log_level: str = "info"
    log_text: bool = False  # the request log also holds prompts and answers
    node: NodeSettings | None = None

    @property
    def queries(self) -> int:
        """The most tokens of a decode row: its last sample and its drafts."""
        return self.draft_tokens + 1

    @property
    def most_micro_batches(self) -> int:
        return 2 if self.overlap_tokens else 1

    @property
    def workers(self) -> int:
        return 1 if self.one_rank else self.layout.world

    @property
    def replicas(self) -> int:
        """Those that get requests."""
        return 1 if self.one_rank else self.layout.dp

    @property
    def local_workers(self) -> int:
        """The workers that share this machine."""
        return self.node.workers if self.node else self.workers

    @property
    def owner_address(self) -> str:
        """For an `Engine`'s own client."""
        return f"ipc://{self.private_dir}/owner"

    @property
    def requests_address(self) -> str:
        return f"ipc://{self.private_dir}/requests"

    @property
    def steps_address(self) -> str:
        return (self.node and self.node.steps_address) or f"ipc://{self.private_dir}/steps-{self.restarts}"

    @property
    def rendezvous(self) -> str:
        return (self.node and self.node.rendezvous) or f"file://{self.private_dir}/rendezvous-{self.restarts}"

    @property
    def collectives_file(self) -> Path:
        """Where a lone rank lists, before it is ready, the collectives that its steps leave out."""
        return Path(self.private_dir, "collectives.json")

    def local_rank(self, rank: int) -> int:
        return rank - self.node.first_rank if self.node else rank

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def padded(self, tokens: int) -> int:
        """A micro-batch's tokens divide by tp where each lives on one rank.

        Many divide by 4, for cuBLAS's FP8 product, and so does a rank's large share of them.
        """
        ranks = self.layout.tp if self.layout.sequence_parallel else 1
        parts = 2 if 0 < self.overlap_tokens <= tokens else 1
        unit = 4 * ranks if tokens > 128 * ranks else math.lcm(ranks, 4 if tokens > 128 else 1)
        return tokens + -tokens % (parts * unit)

    def micro_batches(self, tokens: int) -> int:
        """Of a step in which each replica has `tokens`, padding included."""
        return 2 if 0 < self.overlap_tokens <= tokens and tokens % (2 * self.layout.tp) == 0 else 1
