"""What the tests plant in an engine's processes."""

import json
import time
from array import array
from pathlib import Path

DICTATED_SEED, FAILING_SEED = 424242, 131313


def dictate(script):
    """A request with that seed gets the tokens in the file `script`, five for each that the model makes."""
    from latentserve.runtime.tokenizer.sample import Sample

    add = Sample.add

    def add_dictated(self, progress, *rest):
        if self._params.seed != DICTATED_SEED:
            return add(self, progress, *rest)
        left = json.loads(Path(script).read_text())[self.generated :]
        progress.token_bytes = array("i", left[: 5 * len(progress.tokens)]).tobytes()
        add(self, progress, *rest)
        if len(left) == len(progress.tokens) and not self.finished:
            self.finish("stop")

    Sample.add = add_dictated


def fail_masks():
    """The matcher of a request with FAILING_SEED is given a token that no grammar allows, as its third."""
    from latentserve.runtime.tokenizer.frontend import Frontend

    advance = Frontend._advance

    def advance_wrongly(self, update, sample, entry):
        if sample._params.seed == FAILING_SEED and sample.generated == 2:
            update.token_bytes = bytes(4)
        advance(self, update, sample, entry)

    Frontend._advance = advance_wrongly


def wait_for_file(path):
    while not Path(path).exists():
        time.sleep(0.02)


def report_stalls_after(seconds):
    from latentserve.runtime.http import routes

    routes.STALL_SECONDS = seconds


def tighten_limits(seconds, held_bytes, held_logprobs):
    from latentserve.runtime.http import backend, connection, intake

    connection.PATIENCE_SECONDS = seconds
    intake.MAX_HELD_BYTES = held_bytes
    backend.MAX_HELD_LOGPROBS = held_logprobs
