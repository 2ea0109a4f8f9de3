"""Code that tests of drafts inject into an engine's processes."""

import itertools
import json
import os
from pathlib import Path


def log_drafts(folder):
    """Append a JSON line to `folder`/drafts-RANK.log for each draft, with the logits that it was drawn from."""
    from latentserve.runtime.worker import drafter, sampler

    sample, append_drafts, drawn_from = sampler.sample, drafter.append_drafts, []

    def sample_and_keep(logits, rows, positions, settings, *rest):
        drawn_from[:] = logits, positions, settings.int_params[:, 1]
        sample(logits, rows, positions, settings, *rest)

    def append_and_log(drawn, rows, depth, progress):
        logits, positions, seeds = drawn_from
        with Path(folder, f"drafts-{os.environ['RANK']}.log").open("a") as file:
            for index, row in enumerate(rows.tolist()):
                if row and progress.lengths[row] + depth <= progress.limits[row]:
                    entry = {
                        "seed": int(seeds[row]),
                        "length": int(progress.lengths[row]),
                        "pending": progress.next_ids[row, :depth].tolist(),
                        "position": int(positions[index]),
                        "logits": logits[index].tolist(),
                    }
                    print(json.dumps(entry), file=file)
        return append_drafts(drawn, rows, depth, progress)

    sampler.sample, drafter.append_drafts = sample_and_keep, append_and_log


def draft_in_turns(switch=None):
    """For the scheduler: at any batch size, three steps verify drafts and two do not. Or only while `switch` exists."""
    from latentserve.runtime.scheduler.draft_policy import DraftPolicy

    note_planned, turns, drafts = DraftPolicy.note_planned, itertools.cycle([1, 0, 0, 1, 1]), [1]

    def note_and_turn(*args, **options):
        drafts[0] = next(turns) or (switch and not Path(switch).exists())
        note_planned(*args, **options)

    DraftPolicy.note_planned = note_and_turn
    DraftPolicy.queries = lambda self, batch: self._settings.queries if drafts[0] else 1


def plan_for_graphs(rows):
    """For the scheduler. Workers without graphs run such steps in the same shapes, kernel by kernel."""
    import msgspec

    from latentserve.runtime.scheduler.scheduler import Scheduler

    start = Scheduler.__init__
    Scheduler.__init__ = lambda self, settings, pages: start(
        self, msgspec.structs.replace(settings, graph_rows=rows, always_draft_rows=1), pages
    )
