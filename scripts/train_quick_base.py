"""Trains the base model that `llama2_70b_lora --quick` adapts, and writes it into that benchmark.

It is transformers' own Llama, so that the file is in Meta's form. This takes a CPU some minutes.
"""

import numpy as np
import safetensors.torch
import torch
from transformers import LlamaForCausalLM, get_cosine_schedule_with_warmup

from trainmark.benchmarks.llama2_70b_lora.model import llama2_config
from trainmark.benchmarks.llama2_70b_lora.quick import QUICK_BASE, base_chapters
from trainmark.plan.benchmarks import find_benchmark

STEPS, WARMUP_STEPS, BATCH, LEARNING_RATE = 3000, 100, 16, 3e-3
#: A quarter of the length that it is adapted to.
LENGTH = 64


def main() -> None:
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    text = " ".join(sentence for chapter in base_chapters() for sentence in chapter)
    windows = np.lib.stride_tricks.sliding_window_view(np.frombuffer(text.encode(), "u1"), LENGTH)
    model = LlamaForCausalLM(llama2_config(find_benchmark("llama2_70b_lora").recipe(quick=True)))
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, (0.9, 0.95), weight_decay=0.1)
    schedule = get_cosine_schedule_with_warmup(optimizer, WARMUP_STEPS, STEPS)
    for step in range(1, STEPS + 1):
        tokens = torch.from_numpy(windows[random.integers(len(windows), size=BATCH)]).long()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 500 == 0:
            print(f"Step {step:,}: loss {loss.item():.3f}", flush=True)
    QUICK_BASE.parent.mkdir(exist_ok=True)
    weights = model.bfloat16().state_dict()
    QUICK_BASE.write_bytes(safetensors.torch.save(weights, {"format": "pt"}))


if __name__ == "__main__":
    main()
