"""TRL's GRPOTrainer with latentserve as its rollout engine. Run: python examples/trl_grpo.py. It needs trl."""

import tempfile
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from latentserve import Engine, SamplingParams
from latentserve.demo import CHECKPOINT, in_words

HEAT = 3.5
policy = AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(CHECKPOINT)
tokenizer.pad_token = tokenizer.eos_token


def rollout(prompts: list[str], trainer: GRPOTrainer) -> dict[str, Any]:
    """The trainer has repeated each prompt for its group."""
    engine.update_weights(trainer.model.state_dict(), version=trainer.state.global_step)
    prompt_ids = tokenizer(prompts)["input_ids"]
    params = SamplingParams(temperature=HEAT, max_tokens=6, logprobs=0, logprobs_after="temperature")
    outputs = engine.generate_batch(prompt_ids, params)
    return {
        "prompt_ids": prompt_ids,
        "completion_ids": [output.token_ids for output in outputs],
        "logprobs": [output.logprobs for output in outputs],
    }


def is_right(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
    return [float(text == in_words(int(prompt))) for prompt, text in zip(prompts, completions, strict=True)]


with Engine(CHECKPOINT, kv_tokens=8192, quiet=True) as engine, tempfile.TemporaryDirectory() as folder:
    config = GRPOConfig(
        folder,
        max_steps=20,
        per_device_train_batch_size=96,
        num_generations=16,
        temperature=HEAT,
        learning_rate=3e-4,
        logging_steps=4,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
    )
    dataset = Dataset.from_dict({"prompt": ["7", "42", "300", "19", "80", "5000"]})
    GRPOTrainer(policy, is_right, config, dataset, processing_class=tokenizer, rollout_func=rollout).train()
