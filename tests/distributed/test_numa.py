import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from latentserve.runtime.worker import joining
from latentserve.runtime.worker.joining import cpus_beside


@pytest.mark.parametrize(
    ("listed", "expected"),
    [("0-2,8,10-63\n", {1, 2, 8}), ("32-63\n", {1, 2, 3, 8}), ("\n", {1, 2, 3, 8}), (None, {1, 2, 3, 8})],
)
def test_a_worker_stays_within_its_own_cpus_and_always_has_some(tmp_path, listed, expected):
    if listed:
        (tmp_path / "local_cpulist").write_text(listed)
    assert cpus_beside(tmp_path, {1, 2, 3, 8}) == expected


def test_every_thread_is_bound_to_the_cpus_of_the_gpu_s_pci_device():
    gpu = SimpleNamespace(pci_domain_id=0, pci_bus_id=0xCB, pci_device_id=0)
    with (
        mock.patch.object(torch.cuda, "get_device_properties", return_value=gpu),
        mock.patch.object(joining, "cpus_beside", return_value={7}) as beside,
        mock.patch.object(os, "sched_setaffinity") as bind,
        ThreadPoolExecutor(1) as pool,
    ):
        other_thread = pool.submit(threading.get_native_id).result()
        joining._bind_to_numa_node(torch.device("cuda", 0))
    assert beside.call_args.args[0] == Path("/sys/bus/pci/devices/0000:cb:00.0")
    bind.assert_has_calls([mock.call(thread, {7}) for thread in (os.getpid(), other_thread)], any_order=True)
