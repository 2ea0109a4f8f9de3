"""Rollout, update, rollout. Run: torchrun --standalone --nproc-per-node 2 examples/rl_loop.py

The policy is the demo model, sampled so hot that it often misspells. A reward for right answers trains all of it,
experts included, by REINFORCE with each prompt's mean reward as the baseline. The trainer replays the rollout's
routing.
"""

from contextlib import ExitStack
from functools import partial

import numpy
import torch
import torch.distributed as dist
from tokenizers import Tokenizer
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from latentserve import Engine, Output, SamplingParams
from latentserve.demo import CHECKPOINT, in_words

HEAT = 3.5
GROUP = 16
UPDATES = 12

dist.init_process_group("gloo")  # the trainer's own group; this small one stays on the CPU
rank, world = dist.get_rank(), dist.get_world_size()
policy = AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32)
optimizer = torch.optim.Adam(policy.parameters(), lr=8e-4)
numbers = [7, 42, 300, 19, 80, 5000]
tokenizer = Tokenizer.from_file(str(CHECKPOINT / "tokenizer.json"))
prompts = [tokenizer.encode(str(number)).ids for number in numbers]
routers = [layer.mlp.gate for layer in policy.model.layers if hasattr(layer.mlp, "gate")]


def replay(chosen: torch.Tensor, router: torch.nn.Module, _inputs: object, outputs: tuple) -> tuple:
    """A router's forward hook: the rollout's experts, with weights from the trainer's logits, so that it learns."""
    logits = outputs[0]
    scores = logits.sigmoid().gather(1, chosen)
    return logits, scores / scores.sum(1, keepdim=True) * router.routed_scaling_factor, chosen


def logprobs_of(prompt: list[int], samples: list[Output]) -> tuple[torch.Tensor, torch.Tensor]:
    """The policy's, [samples, tokens] with zeros for padding: its own, and those at the sampling temperature."""
    ids = pad_sequence([torch.tensor(sample.token_ids) for sample in samples], batch_first=True, padding_value=-1)
    is_token, ids = ids >= 0, ids.clamp(min=0)
    routed = [torch.from_numpy(numpy.asarray(sample.routed_experts)).long() for sample in samples]
    by_layer = pad_sequence(routed, batch_first=True).flatten(0, 1).unbind(1)
    with ExitStack() as hooks:
        for router, chosen in zip(routers, by_layer, strict=True):
            hooks.enter_context(router.register_forward_hook(partial(replay, chosen)))
        logits = policy(torch.cat([torch.tensor([prompt] * len(ids)), ids[:, :-1]], dim=1)).logits[:, len(prompt) - 1 :]
    own, hot = ((logits / heat).log_softmax(-1).gather(2, ids[..., None])[..., 0] * is_token for heat in (1, HEAT))
    return own, hot


with Engine.from_torchrun(CHECKPOINT, dp=world, dtype="float32", return_routed_experts=True, quiet=True) as engine:
    for step in range(UPDATES + 1):
        params = SamplingParams(n=GROUP, temperature=HEAT, max_tokens=6, logprobs=0, routed_experts=True, seed=step)
        groups = [output.samples for output in engine.generate_batch(prompts, params)]
        rewards = torch.tensor(
            [[sample.text == in_words(n) for sample in group] for n, group in zip(numbers, groups, strict=True)]
        ).float()
        engine.sleep(weights="drop")  # the trainer may use the GPUs' memory now

        optimizer.zero_grad()
        gap = torch.zeros(())  # between the engine's logprobs and the trainer's
        for at in range(rank, len(prompts), world):
            own, hot = logprobs_of(prompts[at], groups[at])
            for row, sample in zip(own.detach(), groups[at], strict=True):
                gap = gap.maximum((row[: len(sample.logprobs)] - torch.tensor(sample.logprobs)).abs().max())
            ((rewards[at].mean() - rewards[at]) @ hot.sum(1)).backward()
        dist.all_reduce(gap, dist.ReduceOp.MAX)
        if rank == 0:
            version = groups[0][0].weight_versions[0]
            print(f"version {version}: mean reward {rewards.mean():.2f}, logprobs differ by {gap:.1e}")
        if step == UPDATES:
            break
        for parameter in policy.parameters():
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            dist.all_reduce(parameter.grad)
        optimizer.step()

        engine.wake(cache=False)
        engine.update_weights(policy.state_dict(), version=step + 1)
        engine.wake()

dist.destroy_process_group()
