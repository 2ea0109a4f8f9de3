"""Deterministic mode's own attention plan and sums over ranks give right results. Only a GPU can show them bitwise."""

from unittest import mock

import msgspec
import pytest

from latentserve.launch import supervisor

from .harness import case, random_tokens, sampled, start_rig


@pytest.mark.parametrize(
    "setup",
    [case("v3", 3, 1, 1, 2, full=True), case("v3", 2, 2, 4, 0, full=True), case("llama3", 1, 1, 1, 0, full=True)],
)
def test_logprobs_match_transformers(tiny, tmp_path, setup):
    (kind, tp, dp, ep, drafts), resolve_settings = setup, supervisor.resolve_settings

    def as_on_a_gpu(*args):
        return msgspec.structs.replace(resolve_settings(*args), deterministic=True, graph_tokens=[16])

    with (
        mock.patch.object(supervisor, "resolve_settings", as_on_a_gpu),
        start_rig(tiny(kind), tmp_path, tp, dp, ep, max_running=2, max_step_tokens=60, draft_tokens=drafts) as rig,
    ):
        lengths = [(150, 20), (9, 2), (1, 3), (150, 2)]
        rig.run(
            *(
                (random_tokens(size, size), sampled(new, prompt_logprobs=2 if size == 9 else None))
                for size, new in lengths
            )
        )
        used = {name for step in rig.steps()[0] for name, *_ in step.collectives}
    assert ("all_to_all_single" in used) == (tp * dp > 2)
