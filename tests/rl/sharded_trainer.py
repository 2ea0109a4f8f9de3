"""A job of two ranks that hold the model as DTensors: torchrun ... -m tests.rl.sharded_trainer FIRST OTHER ENDPOINT."""

import sys
from pathlib import Path

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from latentserve import Client, Engine, RequestError, WeightSender

from .scenarios import scores, stacked


def main(first, other, endpoint):
    mesh = init_device_mesh("cpu", (2,))

    def sharded(folder):
        return {name: distribute_tensor(tensor, mesh, [Shard(0)]) for name, tensor in stacked(Path(folder)).items()}

    client = Client(endpoint) if dist.get_rank() == 0 else None
    with WeightSender(client, bucket_bytes=20_000) as sender:
        wrong = {"nonsense": sharded(other)["model.norm.weight"]} | sharded(other)
        if client:  # the other rank is not left in a gather
            with pytest.raises(RequestError, match="does not use: nonsense"):
                sender.send(wrong)
        else:
            sender.send(wrong)
        sender.send(sharded(other), version="sharded")
    with Engine.from_torchrun(first, tp=2, device="cpu", quiet=True) as engine:
        fresh = scores(engine)
        engine.update_weights(sharded(other))
        assert scores(engine) != fresh
        engine.update_weights(sharded(first))
        assert scores(engine) == fresh
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
