"""A trainer in a process of its own: python -m tests.rl.trainer ENDPOINT DEVICE. A line of its input is an update."""

import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import torch

from latentserve import Client, WeightSender
from latentserve.parallel.weight_group import WeightGroup

from .scenarios import stacked


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def dying_halfway(tensors, where):
    for count, item in enumerate(tensors.items()):
        if count == len(tensors) // 2:
            if where == "between buckets":
                die()
            broadcast = WeightGroup.broadcast  # the workers then wait for the rest of a bucket
            patch = lambda group, bucket, broadcast=broadcast: die(broadcast(group, bucket[:-1]))  # noqa: E731
            mock.patch.object(WeightGroup, "broadcast", patch).start()
        yield item


def main(endpoint, device):
    senders = {}
    with Client(endpoint, connect_timeout=120) as client:
        for line in sys.stdin:
            order = json.loads(line)
            via = order["via"]
            sender = senders[via] = senders.get(via) or WeightSender(client, via, bucket_bytes=20_000)
            tensors = {name: tensor.to(device) for name, tensor in stacked(Path(order["folder"])).items()}
            sender.send(dying_halfway(tensors, order["die"]) if order["die"] else tensors, version=order["version"])
            print("sent", flush=True)
        for sender in senders.values():
            sender.close()


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(*sys.argv[1:])
