"""A real scheduler and one real worker in this process, for tests that look inside the model."""

import json
from pathlib import Path

import msgspec
import torch

from latentserve import SamplingParams
from latentserve.launch.options import OneRankOptions
from latentserve.launch.preflight import resolve_settings
from latentserve.runtime.messages import Submit, packed_ids
from latentserve.runtime.scheduler.scheduler import Scheduler
from latentserve.runtime.worker.joining import join_ranks
from latentserve.runtime.worker.startup import start_worker


def config_only(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class InProcess:
    """On dummy weights. In a layout of several ranks it is rank 0 alone."""

    @torch.no_grad()
    def __init__(self, folder, changes=None, **options):
        options = OneRankOptions(**{"device": "cpu", "load_format": "dummy", "kv_tokens": 2048} | options)
        self.settings = msgspec.structs.replace(resolve_settings(str(folder), options, Path(folder)), **changes or {})
        self.worker, pages = start_worker(self.settings, 0, lambda phase: None, join_ranks)
        self.model, self.scheduler = self.worker.model, Scheduler(self.settings, pages)
        self.scheduler.resume(pages, self.worker.kv_cache.states.slots)

    @torch.no_grad()
    def generate(self, prompts, max_tokens):
        """Each prompt's greedy (tokens, logprobs)."""
        params = SamplingParams(max_tokens=max_tokens, temperature=0, stop_token_ids=[], logprobs=0)
        for index, prompt in enumerate(prompts):
            self.scheduler.submit(Submit(index, packed_ids(prompt), params))
        results = [([], []) for _ in prompts]
        while plans := self.scheduler.plan():
            for progress in self.scheduler.commit(self.worker.run(plans[0]).wait()):
                assert not progress.failure, progress.failure
                results[progress.id][0].extend(progress.tokens)
                results[progress.id][1].extend(progress.logprobs)
        assert all(len(tokens) == max_tokens for tokens, _ in results)
        return results
