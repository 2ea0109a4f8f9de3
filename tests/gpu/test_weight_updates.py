"""A trainer's process updates a server on the same GPU: by CUDA IPC, by NCCL, and while it sleeps."""

import pytest
import torch

from latentserve import Engine, WeightSender
from tests.rl.scenarios import check_death, check_update, scores, stacked, trainer
from tests.tiny import write_tiny

pytestmark = pytest.mark.gpu

SIZES = {"max_running": 2, "max_step_tokens": 64, "kv_tokens": 2048, "page_size": 16}
# NCCL takes ranks with different host ids for different machines, and so lets them share a GPU.
APART = {"NCCL_HOSTID": "trainer", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}  # as trainers often run


@pytest.fixture(scope="module")
def started(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("updates")
    options = {"endpoint": f"ipc://{folder}/socket", "allow_admin": True, "share_gpu": True, "quiet": True}
    with Engine(tiny("v3"), device="cuda", dtype="float32", dp=2, **SIZES, **options) as server:
        yield server, (tiny("v3"), write_tiny("v3", folder / "other", seed=1), scores(server))


def test_dropped_weights_come_back_by_cuda_ipc_before_the_cache_wakes(started):
    server, (first, _, fresh) = started
    server.sleep(weights="drop")
    server.wake(cache=False)
    tensors = {name: tensor.cuda() for name, tensor in stacked(first).items()}
    WeightSender(server, "cuda-ipc").send(tensors)
    server.wake()
    assert scores(server) == fresh
    # Too large for the buffer, which is replaced while the workers have it mapped.
    head = tensors["lm_head.weight"]
    pairs = [("lm_head.weight", head * 2), ("model.layers.3.embed_tokens.weight", torch.zeros(1 << 20))]
    WeightSender(server, "cuda-ipc", bucket_bytes=1).send([*pairs, ("lm_head.weight", head)], partial=True)
    assert scores(server) == fresh


def test_cuda_ipc_and_nccl_equal_a_fresh_engine_and_a_death_leaves_no_hang(started):
    server, models = started
    server.wake()
    with trainer(server.endpoint, "cuda", **APART) as send, trainer(server.endpoint, "cuda", **EXPANDABLE) as share:
        check_update(server, share, "cuda-ipc", *models)
        check_death(server, share, "cuda-ipc", "between buckets", *models)
        check_update(server, send, "broadcast", *models)
        check_death(server, send, "broadcast", "in a bucket", *models)
