"""The MTP layer's drafts against transformers' own decoder layer, with and without one selection for all passes."""

import json
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from tests.drafts import probes, reference
from tests.injection import injected
from tests.models.harness import case, random_tokens, sampled, start_rig
from tests.tiny import reference_model

from .tiny import TOP_K

pytestmark = pytest.mark.full

HOT = 6.0  # the shared noise then decides, and many drafts are accepted


def mtp_reference(folder, scratch):
    """A model one layer deeper loads the MTP layer's attention and experts as its last layer."""
    config, model = json.loads((folder / "config.json").read_text()), reference_model(str(folder))
    last, tensors = config["num_hidden_layers"], load_file(folder / "model.safetensors")
    more = {"indexer_types": ["full"], "mlp_layer_types": ["sparse"], "num_hidden_layers": 1}
    scratch.mkdir()
    (scratch / "config.json").write_text(
        json.dumps(config | {key: config[key] + more[key] for key in more & config.keys()})
    )
    (scratch / "model.safetensors").symlink_to(folder / "model.safetensors")
    layer = reference_model(str(scratch)).model.layers[last]

    def weight(name):
        return tensors[f"model.layers.{last}.{name}.weight"].float()

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], weight(name), model.config.rms_norm_eps)

    @cache
    def layer_arguments(count):
        """The mask and the angles for so many tokens, in the form that this release of transformers has."""
        given = {}
        with model.model.layers[0].register_forward_pre_hook(lambda *call: given.update(call[2]), with_kwargs=True):
            model.model(torch.zeros(1, count, dtype=torch.long), use_cache=False)
        return given

    @torch.no_grad()
    def draft_logits(_, confirmed, drafts):
        ids, first = torch.tensor([confirmed + drafts]), len(confirmed) - 1

        def reuse(module, inputs, selected):
            selected[:, first:] = selected[:, first - 1]

        hook = config.get("index_share_for_mtp_iteration") and layer.self_attn.indexer.register_forward_hook(reuse)
        states = model.model(ids[:, :first], use_cache=False).last_hidden_state
        for count in range(first, ids.shape[1]):
            pair = torch.cat(
                [norm(model.model.embed_tokens(ids[:, 1 : count + 1]), "enorm"), norm(states, "hnorm")], -1
            )
            out = layer(pair @ weight("eh_proj").T, **layer_arguments(count))
            out = out[0] if isinstance(out, tuple) else out
            states = torch.cat([states, norm(out[:, -1:], "shared_head.norm")], 1)
        if hook:
            hook.remove()
        return model.lm_head(states[0, -1])

    return draft_logits


@pytest.mark.parametrize("setup", [case("v32", 2, 1, 1), case("glm", 1, 1, 1), case("glm", 1, 2, 2)])
def test_drafts_and_answers_match(sparse, tmp_path, monkeypatch, setup):
    kind, *layout = setup
    monkeypatch.setattr(reference, "draft_logits", mtp_reference(sparse(kind), tmp_path / "deeper"))
    sizes = {"max_model_len": 96, "kv_tokens": 112, "max_step_tokens": 48, "max_running": 4, "page_size": 4}
    logging = injected(probes.log_drafts, folder=tmp_path)
    with (
        injected(probes.plan_for_graphs, role="scheduler", rows=[1, 3]),
        start_rig(sparse(kind), tmp_path, *layout, draft_tokens=3, also=logging, **sizes) as rig,
    ):
        lengths = (5, TOP_K - 3, 3 * TOP_K)
        requests = [(random_tokens(size, size), sampled(9, seed=100 + size, temperature=HOT)) for size in lengths]
        outputs = zip(requests, rig.run(*requests), strict=True)
        sequences = {params.seed: prompt + output.token_ids for (prompt, params), output in outputs}
        rig.run((random_tokens(93, seed=0), sampled(3, temperature=HOT)))  # its drafts pass the context's end
        assert rig.stats().mean_accepted_length > 1.2
    depths = reference.assert_drafts_match(sparse(kind), tmp_path, layout[0], sequences)
    assert all(seen == {1, 2, 3} for seen in depths.values())
