"""What a worker does with a step whose masks are still to come."""

import shutil
from unittest import mock

import numpy as np
import torch

from latentserve import SamplingParams
from latentserve.demo import CHECKPOINT
from latentserve.models.decoder import Decoder
from latentserve.runtime.messages import Allow, Submit, packed_ids
from tests.models.in_process import InProcess


def only(token, vocab_size):
    return np.packbits(np.arange(vocab_size) == token, bitorder="little").tobytes()


@torch.no_grad()
def test_the_forward_pass_is_launched_before_the_masks_are_read(tmp_path):
    engine = InProcess(shutil.copytree(CHECKPOINT, tmp_path / "demo"))
    scheduler, worker, vocab_size = engine.scheduler, engine.worker, engine.settings.vocab_size
    scheduler.submit(Submit(0, packed_ids([5, 6]), SamplingParams(max_tokens=3), mask=only(70, vocab_size)))
    [prefill], [decode] = scheduler.plan(), scheduler.plan()
    updates = scheduler.commit(worker.run(prefill).wait())

    def receive_masks():
        assert forward.call_count == 1
        scheduler.allow(Allow(0, only(80, vocab_size)))
        return scheduler.masks()[0]

    worker.receive_masks = receive_masks
    with mock.patch.object(Decoder, "__call__", autospec=True, side_effect=Decoder.__call__) as forward:
        updates += scheduler.commit(worker.run(decode).wait())
    assert [token for update in updates for token in update.tokens] == [70, 80]
