"""The draft layers' logits, against transformers' own modules put together as the authors' code does."""

import json
import re

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tests.drafts import probes, reference
from tests.injection import injected
from tests.models.harness import case, random_tokens, sampled, start_rig
from tests.tiny import reference_model

from .test_layouts import HOT, page_size
from .tiny import deepened, text_of

pytestmark = pytest.mark.full


class Deeper:
    """A model whose last layers are the draft layers. V4's has their last collapse and norm too."""

    def __init__(self, folder, scratch):
        self.config = json.loads((folder / "config.json").read_text())
        self.first = text_of(self.config)["num_hidden_layers"]
        self.tensors = load_file(folder / "model.safetensors")
        renamed = dict(self.tensors)
        for name, tensor in self.tensors.items():
            if found := re.fullmatch(r"mtp\.(\d)\.(.*)", name):
                is_last = found[2].startswith(("norm.", "hc_head"))
                renamed[found[2] if is_last else f"layers.{self.first + int(found[1])}.{found[2]}"] = tensor.clone()
            elif ".layers.0.hc_" in name:  # unused: GLM's MTP layer has a plain residual
                renamed[name.replace(".0.", f".{self.first}.")] = tensor.clone()
        scratch.mkdir()
        save_file(renamed, scratch / "model.safetensors", {"format": "pt"})
        (scratch / "config.json").write_text(json.dumps(deepened(self.config)))
        self.model = reference_model(str(scratch))
        self.text = self.model.get_decoder()
        self.main = reference_model(str(folder)).get_decoder()
        self.layers = self.text.layers[self.first :]

    def weight(self, name):
        return self.tensors[f"{name}.weight"].float()

    def norm(self, x, name):
        return F.rms_norm(x, x.shape[-1:], self.weight(name), self.text.config.rms_norm_eps)

    def arguments(self, module, count):
        """The masks and angles that it gets for so many tokens."""
        given = {}
        with module.register_forward_pre_hook(lambda *call: given.update(call[2]), with_kwargs=True):
            self.text(torch.zeros(1, count, dtype=torch.long), use_cache=False)
        return given

    def streams_after(self, layer, ids):
        outputs = []
        with self.main.layers[layer].register_forward_hook(lambda *call: outputs.append(call[2])):
            self.main(torch.tensor([ids]), use_cache=False)
        return outputs[0]

    def v4_logits(self, streams):
        return self.model.lm_head(self.text.norm(self.text.hc_head(streams)))[0]


def v4_mtp(deeper, confirmed, drafts):
    ids, [layer] = torch.tensor([confirmed + drafts]), deeper.layers
    streams = deeper.streams_after(-1, confirmed[:-1])
    for count in range(len(confirmed) - 1, ids.shape[1]):
        tokens = deeper.norm(deeper.text.embed_tokens(ids[:, 1 : count + 1]), "mtp.0.enorm")
        joined = deeper.norm(streams, "mtp.0.hnorm") @ deeper.weight("mtp.0.h_proj").T
        joined = joined + (tokens @ deeper.weight("mtp.0.e_proj").T)[:, :, None]
        streams = torch.cat([streams, layer(joined, **deeper.arguments(layer, count))[:, -1:]], dim=1)
    return deeper.v4_logits(streams)[-1]


def dspark(deeper, confirmed, drafts):
    """Each attention takes the model's states and then the block, which sees the last window of those and itself."""
    config, known = deeper.config, len(confirmed) - 1
    size = config["dspark_block_size"]
    means = [deeper.streams_after(layer, confirmed[:-1]).mean(2) for layer in config["dspark_target_layer_ids"]]
    states = deeper.norm(torch.cat(means, dim=2) @ deeper.weight("mtp.0.main_proj").T, "mtp.0.main_norm")
    ids = torch.tensor([[confirmed[-1]] + [config["dspark_noise_token_id"]] * (size - 1)])
    streams = deeper.text.embed_tokens(ids)[:, :, None].repeat(1, 1, 4, 1)
    mask = torch.zeros(1, 1, known + size, known + size)
    mask[..., : max(0, known - config["sliding_window"])] = -torch.inf
    for layer in deeper.layers:
        given = deeper.arguments(layer.self_attn, known + size) | {"attention_mask": {"sliding_attention": mask}}

        def after_the_states(module, args, own, given=given):
            return args, given | {"hidden_states": torch.cat([states, own["hidden_states"]], dim=1)}

        with (
            layer.self_attn.register_forward_pre_hook(after_the_states, with_kwargs=True),
            layer.self_attn.register_forward_hook(lambda *call: (call[2][0][:, known:], None)),
        ):
            streams = layer(streams)
    markov = f"mtp.{len(deeper.layers) - 1}.markov_head.markov_w"
    bias = deeper.weight(f"{markov}2") @ deeper.weight(f"{markov}1")[(confirmed + drafts)[-1]]
    return deeper.v4_logits(streams)[len(drafts)] + bias


def glm_mtp(deeper, confirmed, drafts):
    ids, [layer], first = torch.tensor([confirmed + drafts]), deeper.layers, len(confirmed) - 1
    name = f"model.language_model.layers.{deeper.first}"

    def reuse(module, inputs, selected):
        selected[:, first:] = selected[:, first - 1]

    states = deeper.main(ids[:, :first], use_cache=False).last_hidden_state
    for count in range(first, ids.shape[1]):
        tokens = deeper.norm(deeper.text.embed_tokens(ids[:, 1 : count + 1]), f"{name}.enorm")
        x = torch.cat([tokens, deeper.norm(states, f"{name}.hnorm")], dim=2) @ deeper.weight(f"{name}.eh_proj").T
        given = deeper.arguments(layer.self_attn, count) | {"hidden_states": layer.input_layernorm(x)}
        with layer.self_attn.indexer.register_forward_hook(reuse):
            x = x + layer.self_attn(**given)[0]
        x = x + layer.mlp(layer.post_attention_layernorm(x))
        states = torch.cat([states, deeper.norm(x[:, -1:], f"{name}.shared_head.norm")], dim=1)
    return deeper.model.lm_head(states[0, -1])


DRAFTERS = {"v4": v4_mtp, "v4-dspark": dspark, "glm-5.3-flash": glm_mtp}


@pytest.mark.parametrize(
    "setup",
    [case("v4", 1, 1, 1), case("v4-dspark", 2, 1, 1), case("v4-dspark", 1, 2, 2), case("glm-5.3-flash", 1, 1, 1)],
)
def test_drafts_and_answers_match(stateful, tmp_path, monkeypatch, setup):
    """The last request starts from a snapshot, which must have the draft layers' state too."""
    kind, *layout = setup
    deeper = Deeper(stateful(kind), tmp_path / "deeper")
    monkeypatch.setattr(reference, "draft_logits", torch.no_grad()(lambda _, *tokens: DRAFTERS[kind](deeper, *tokens)))
    sizes = {"max_model_len": 160, "max_step_tokens": 48, "max_running": 4, "page_size": page_size(kind)}
    logging = injected(probes.log_drafts, folder=tmp_path)
    with (
        injected(probes.plan_for_graphs, role="scheduler", rows=[1, 3]),
        start_rig(stateful(kind), tmp_path, *layout, draft_tokens=3, also=logging, **sizes) as rig,
    ):
        requests = [(random_tokens(size, size), sampled(8, seed=100 + size, temperature=HOT)) for size in (5, 124)]
        outputs = rig.run(*requests)
        requests.append((requests[1][0] + outputs[1].token_ids, sampled(5, seed=99, temperature=HOT)))
        outputs += rig.run(requests[-1])
        assert outputs[-1].cached_tokens == 128
        rig.run((random_tokens(157, seed=0), sampled(3, temperature=HOT)))  # its drafts pass the context's end
        assert rig.stats().mean_accepted_length > 1.2
    sequences = {params.seed: prompt + out.token_ids for (prompt, params), out in zip(requests, outputs, strict=True)}
    depths = reference.assert_drafts_match(stateful(kind), tmp_path, layout[0], sequences)
    assert all(seen == {1, 2, 3} for seen in depths.values())
