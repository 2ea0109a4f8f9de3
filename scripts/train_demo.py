"""Train the demo model and write it to latentserve/demo/checkpoint.

usage: python scripts/train_demo.py [STEPS]

The layers are transformers' own, so the weights owe nothing to the code that serves them.
"""

import json
import math
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from torch import Tensor, nn
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as v3

from latentserve.demo import CHECKPOINT, draw_number, in_words

BOS = "<|begin|>"
EOS = "<|end|>"
BATCH = 64
PEAK_RATE = 2e-3
DRAFT_LOSS_WEIGHT = 0.3
BIAS_RATE = 1e-3
CONFIG: dict[str, Any] = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "torch_dtype": "bfloat16",
    "vocab_size": 512,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "tie_word_embeddings": False,
    "hidden_size": 128,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "num_hidden_layers": 3,
    "num_nextn_predict_layers": 1,
    "first_k_dense_replace": 1,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 32,
    "max_position_embeddings": 2048,
    "rope_theta": 1000,
    "moe_intermediate_size": 128,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 4,
    "topk_group": 2,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
TOKENIZER_CONFIG = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "bos_token": BOS,
    "eos_token": EOS,
    # The model knows one question at a time, so a chat is its last message.
    "chat_template": "{{ bos_token }}{{ messages[-1]['content'] | trim }}",
}


def train_tokenizer(rng: random.Random) -> Tokenizer:
    """Byte-level BPE learnt from the answers alone: one token a word, one a digit."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=CONFIG["vocab_size"],
        special_tokens=[BOS, EOS],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator((in_words(draw_number(rng, held_out=False)) for _ in range(20_000)), trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, 0)])
    return tokenizer


class DraftLayer(v3.DeepseekV3DecoderLayer):
    """The MTP layer: predicts token i + 2 from the model's state at i and token i + 1."""

    def __init__(self, config: DeepseekV3Config) -> None:
        super().__init__(config, config.num_hidden_layers)
        width = config.hidden_size
        self.enorm = v3.DeepseekV3RMSNorm(width)
        self.hnorm = v3.DeepseekV3RMSNorm(width)
        self.eh_proj = nn.Linear(2 * width, width, bias=False)
        self.shared_head = nn.ModuleDict({"norm": v3.DeepseekV3RMSNorm(width)})


class DemoModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        config = DeepseekV3Config(**CONFIG, experts_implementation="eager", attn_implementation="sdpa")
        self.main = DeepseekV3ForCausalLM(config)
        self.draft = DraftLayer(self.main.config)
        for weight in self.parameters():
            if weight.dim() > 1:
                nn.init.normal_(weight, std=0.5 * weight.shape[-1] ** -0.5)
        nn.init.normal_(self.main.model.embed_tokens.weight, std=0.5)

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Logits for ids[:, 1:] from the model, and for ids[:, 2:] from the draft layer."""
        body = self.main.model
        draft = self.draft
        state = body(ids[:, :-1], use_cache=False).last_hidden_state
        pair = torch.cat([draft.enorm(body.embed_tokens(ids[:, 1:-1])), draft.hnorm(state[:, :-1])], dim=-1)
        angles = body.rotary_emb(pair, torch.arange(pair.shape[1])[None])
        drafted = draft.shared_head["norm"](draft(draft.eh_proj(pair), position_embeddings=angles))
        return self.main.lm_head(state), self.main.lm_head(drafted)

    def published_tensors(self) -> Iterator[tuple[str, Tensor]]:
        prefix = f"model.layers.{CONFIG['num_hidden_layers']}."
        yield prefix + "embed_tokens.weight", self.main.model.embed_tokens.weight
        yield prefix + "shared_head.head.weight", self.main.lm_head.weight
        for name, tensor in (self.main.state_dict() | self.draft.state_dict(prefix=prefix)).items():
            owner, _, kind = name.rpartition(".")
            if not owner.endswith(".experts"):
                yield name, tensor
                continue
            parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else ("down_proj",)
            for expert, matrix in enumerate(tensor):
                for part, piece in zip(parts, matrix.chunk(len(parts)), strict=True):
                    yield f"{owner}.{expert}.{part}.weight", piece


def balance_experts(router: nn.Module, _inputs: Any, outputs: tuple[Tensor, Tensor, Tensor]) -> None:
    """V3's loss-free balancing: nudge the routing bias towards experts with less than the mean load."""
    if router.training:
        load = outputs[2].flatten().bincount(minlength=CONFIG["n_routed_experts"]).float()
        router.e_score_correction_bias += BIAS_RATE * (load.mean() - load).sign()


def encode(tokenizer: Tokenizer, numbers: list[int]) -> tuple[Tensor, Tensor]:
    """Padded ids, and labels that are -100 outside the answers."""
    ids = []
    labels = []
    for number in numbers:
        prompt = tokenizer.encode(str(number)).ids
        answer = [*tokenizer.encode(in_words(number), add_special_tokens=False).ids, CONFIG["eos_token_id"]]
        ids.append(torch.tensor(prompt + answer))
        labels.append(torch.tensor([-100] * len(prompt) + answer))
    pad = nn.utils.rnn.pad_sequence
    return pad(ids, batch_first=True, padding_value=1), pad(labels, batch_first=True, padding_value=-100)


@torch.no_grad()
def report_accuracy(model: DemoModel, tokenizer: Tokenizer, count: int) -> None:
    rng = random.Random(1)
    ids, labels = encode(tokenizer, [draw_number(rng, held_out=True) for _ in range(count)])
    shares = [
        ((logits.argmax(-1) == labels[:, ahead:]) | (labels[:, ahead:] < 0)).all(1).float().mean().item()
        for ahead, logits in enumerate(model.eval()(ids), 1)
    ]
    print(f"held-out answers wholly right: {shares[0]:.2%}; by the draft layer: {shares[1]:.2%}", flush=True)
    model.train()


def main(steps: int) -> None:
    torch.manual_seed(0)
    rng = random.Random(0)
    tokenizer = train_tokenizer(rng)
    model = DemoModel()
    for module in model.modules():
        if isinstance(module, v3.DeepseekV3TopkRouter):
            module.register_forward_hook(balance_experts)
    optimizer = torch.optim.AdamW(model.parameters(), PEAK_RATE, betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / 100) * (1 + math.cos(math.pi * step / steps)) / 2
    )
    for step in range(1, steps + 1):
        ids, labels = encode(tokenizer, [draw_number(rng, held_out=False) for _ in range(BATCH)])
        main_loss, draft_loss = (
            F.cross_entropy(logits.flatten(0, 1), labels[:, ahead:].flatten())
            for ahead, logits in enumerate(model(ids), 1)
        )
        (main_loss + DRAFT_LOSS_WEIGHT * draft_loss).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 250 == 0:
            print(f"step {step}, loss {main_loss.item():.4f}, ", end="")
            report_accuracy(model, tokenizer, 500)
    report_accuracy(model, tokenizer, 5000)

    CHECKPOINT.mkdir(exist_ok=True)
    tensors = {
        name: tensor.detach().to(torch.float32 if name.endswith("bias") else torch.bfloat16, copy=True)
        for name, tensor in model.published_tensors()
    }
    save_file(tensors, CHECKPOINT / "model.safetensors", metadata={"format": "pt"})
    tokenizer.save(str(CHECKPOINT / "tokenizer.json"))
    for name, content in (("config.json", CONFIG), ("tokenizer_config.json", TOKENIZER_CONFIG)):
        (CHECKPOINT / name).write_text(json.dumps(content, indent=2) + "\n")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 3000)
