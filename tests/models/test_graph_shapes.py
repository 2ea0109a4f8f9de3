"""Steps padded to the shapes of CUDA graphs. Without a GPU, workers run those shapes kernel by kernel."""

import json
import os
from unittest import mock

import msgspec
import pytest

from latentserve.launch import supervisor
from tests.injection import injected

from .harness import case, random_tokens, sampled, start_rig


def log_shapes(folder):
    """A line for each step with chunks: the graph that this rank took, or none."""
    from latentserve.runtime.worker.graphs import Graphs
    from latentserve.runtime.worker.worker import Worker

    run, run_graph, taken = Worker.run, Graphs.run, []

    def run_and_log(self, plan):
        taken.clear()
        result = run(self, plan)
        with open(f"{folder}/shapes{os.environ['RANK']}", "a") as file:
            print(json.dumps([plan.header.step, *taken]), file=file)
        return result

    Worker.run = run_and_log
    Graphs.run = lambda self, form, launch: (
        taken.append((form.tokens, form.paged_tokens)) or run_graph(self, form, launch)
    )


@pytest.mark.parametrize(
    "setup",
    [
        case("v3", 1, 1, 0, full=True),
        case("llama3", 1, 2, 0),
        case("v3", 1, 1, 2, full=True),
        case("v3", 2, 2, 2, full=True),
    ],
)
def test_prompts_beside_decode_rows_in_padded_steps(tiny, tmp_path, setup):
    kind, tp, dp, drafts = setup
    resolve_settings = supervisor.resolve_settings
    with (
        mock.patch.object(
            supervisor,
            "resolve_settings",
            lambda *args: msgspec.structs.replace(resolve_settings(*args), graph_tokens=[15, 200]),
        ),
        start_rig(
            tiny(kind),
            tmp_path,
            tp,
            dp,
            max_running=2,
            max_step_tokens=300,
            draft_tokens=drafts,
            also=injected(log_shapes, folder=tmp_path),
        ) as rig,
    ):
        # Two rows: each later prompt is admitted beside a decode row. 250 tokens fit no graph.
        lengths = [(140, 30), (9, 2), (150, 2), (5, 2), (250, 2), (1, 2)]
        rig.run(*((random_tokens(size, f"{size} {copy}"), sampled(new)) for size, new in lengths for copy in range(dp)))
        # One replica alone extends a cached prefix: by a few tokens, which are paged, and by many.
        for more in (3, 50):
            rig.run((random_tokens(140, "140 0") + random_tokens(more, more), sampled(2)))
        assert [step.form for step in rig.steps()[0] if max(step.live) == 50 + 140 % 8] == ["PrefillGraph"]
    logs = [list(map(json.loads, (tmp_path / f"shapes{rank}").read_text().splitlines())) for rank in range(tp * dp)]
    assert all(log == logs[0] for log in logs), "ranks took different graphs for the same collectives"
    shapes = [shape for _, *taken in logs[0] for shape in taken]
    assert {(size > 100, paged > 0) for size, paged in shapes} >= {(True, False), (True, True), (False, True)}
