"""DeepSeek's MTP layer from transformers' own modules, in fp32 and without a cache."""

import json
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from tests.tiny import reference_model
from tests.tiny.references import follow_the_authors


@cache
def _draft_layer(folder):
    """A model one layer deeper loads the MTP layer's attention and experts as its last layer."""
    from transformers import AutoModelForCausalLM

    config = reference_model(folder).config
    longer = {"mlp_layer_types": [*config.mlp_layer_types, "sparse"]} if hasattr(config, "mlp_layer_types") else {}
    deeper = type(config)(**config.to_dict() | {"num_hidden_layers": config.num_hidden_layers + 1} | longer)
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(folder, config=deeper, **options)
    follow_the_authors(model)
    layer = model.model.layers[-1]
    tensors = {name: tensor for file in Path(folder).glob("*.safetensors") for name, tensor in load_file(file).items()}
    return layer, lambda name: tensors[f"model.layers.{config.num_hidden_layers}.{name}.weight"].float()


@torch.no_grad()
def draft_logits(folder, confirmed, drafts):
    """The logits of the draft that follows the `confirmed` tokens and the `drafts` made since."""
    model, (layer, weight) = reference_model(folder), _draft_layer(folder)

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], weight(name), model.config.rms_norm_eps)

    ids = torch.tensor([confirmed + drafts])
    states = model.model(ids[:, : len(confirmed) - 1], use_cache=False).last_hidden_state
    for count in range(len(confirmed) - 1, ids.shape[1]):
        pair = torch.cat([norm(model.model.embed_tokens(ids[:, 1 : count + 1]), "enorm"), norm(states, "hnorm")], -1)
        angles, mask = model.model.rotary_emb(pair, torch.arange(count)[None]), torch.full((count, count), -1e30)
        out = layer(pair @ weight("eh_proj").T, attention_mask=mask.triu(1)[None, None], position_embeddings=angles)
        states = torch.cat([states, norm(out[:, -1:], "shared_head.norm")], 1)
    return model.lm_head(states[0, -1])


def assert_drafts_match(folder, probe_folder, tp, sequences):
    """Hold the logged drafts of {seed: prompt and answer} against the reference. Returns the depths seen."""
    depths = {seed: set() for seed in sequences}
    for log in Path(probe_folder).glob("drafts-*.log"):
        lines = log.read_text().split("\n")[:-1] if int(log.stem.partition("-")[2]) % tp == tp - 1 else []
        for entry in map(json.loads, lines):
            if tokens := sequences.get(entry["seed"]):
                confirmed, (sample, *drafts) = tokens[: entry["length"] + 1], entry["pending"]
                assert (sample, entry["position"]) == (confirmed[-1], entry["length"] + len(drafts))
                wanted = draft_logits(str(folder), confirmed, drafts)
                torch.testing.assert_close(torch.tensor(entry["logits"]), wanted, atol=1e-3, rtol=0)
                depths[entry["seed"]].add(len(drafts) + 1)
    return depths
