"""A step's results, on their way from the device to the scheduler."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.sampling import KEPT, LOGPROB, TOKEN
from latentserve.parallel.collectives import Collectives
from latentserve.runtime.messages import Result, Scores


@dataclass(frozen=True, kw_only=True)
class PendingResult:
    step: int
    collectives: Collectives
    arrived: torch.cuda.Event | None
    # On the host once `arrived` has passed: "samples", fields of `Scores` as "sampled.FIELD" and "scored.FIELD",
    # and for routing replay "slots" and "routed_experts".
    tensors: dict[str, Tensor]

    def wait(self) -> Result:
        if self.arrived:
            torch.cuda.set_device(self.arrived.device)  # or this thread would open a context on GPU 0
            self.arrived.synchronize()
        self.collectives.check_present()
        arrays = {name: tensor.numpy() for name, tensor in self.tensors.items()}
        samples = arrays["samples"]
        arrays["sampled.logprobs"] = samples[:, LOGPROB]
        sampled, scored = (
            Scores(*(arrays.get(f"{kind}.{field}", samples[:0]).tobytes() for field in Scores.__struct_fields__))
            for kind in ("sampled", "scored")
        )
        tokens = np.where(samples[:, KEPT], samples[:, TOKEN], -1)
        routing = {name: arrays[name].tobytes() for name in ("slots", "routed_experts") if name in arrays}
        replica = self.collectives.layout.replica
        return Result(self.step, replica, tokens=tokens.tobytes(), sampled=sampled, scored=scored, **routing)
