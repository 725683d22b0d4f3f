"""Do the blocks' times add up to the step, and is its peak memory the allocator's?"""

import time
from functools import partial

import pandas as pd
import torch

import nbpkg
from nbpkg.step.loss import Objective
from tests.benchmarks.peers import allocator_peak, race
from tests.step.training import plain_loop, training_peak_ratio

MODELS = {
    "Megatron GPT": lambda: nbpkg.example("megatron-gpt"),
    "Megatron GPT, 4 × 256": lambda: nbpkg.example("megatron-gpt", micro_batch=4, seq_length=256),
    "Megatron MoE": lambda: nbpkg.example("megatron-gpt", num_moe_experts=4, add_bias_linear=False),
} | {
    name: partial(nbpkg.example, name)
    for name in ("llama", "qwen3-moe", "gpt2", "bert", "t5", "vit", "hiera")
}


def training_peak(build):
    """Returns the profile's training peak with AdamW, over the allocator's in a real loop."""

    def training():
        model, inputs = build()
        optimizer = torch.optim.AdamW(model.parameters())
        return plain_loop(model, optimizer, inputs, lambda: Objective(None)(model(**inputs)))

    return training_peak_ratio(training)


def row(build):
    model, inputs = build()
    result = nbpkg.profile(model, inputs, device="cpu", repeats=21, progress=False)
    totals = result.totals.iloc[0]
    peak = allocator_peak(model, lambda: Objective(None)(model(**inputs)).backward())
    return {
        "step ms": totals.step_ms,
        "blocks/step": totals.explained,
        "peak/allocator": totals.peak_bytes / peak,
        "training peak/allocator": training_peak(build),
        "params/model": result.table.params.sum() / sum(each.numel() for each in model.parameters()),
    }


def cost(layers):
    """In training steps of a Llama of hidden size 256, on a batch of 2 × 256."""
    model, inputs = nbpkg.example("llama", num_hidden_layers=layers, seq_length=256)
    for _ in range(5):
        step = race({"step": lambda: (model(**inputs).loss.backward(), model.zero_grad())}, rounds=3)["step"]
        start = time.perf_counter()
        totals = nbpkg.profile(model, inputs, device="cpu", progress=False).totals.iloc[0]
        steps = (time.perf_counter() - start) / step
        yield {"steps": steps, "repeats": totals.repeats, "blocks/step": totals.explained}


if __name__ == "__main__":
    print(pd.DataFrame({name: row(build) for name, build in MODELS.items()}).T.round(3).to_string())
    print("Five profiles of 32 layers, proof included")
    print(pd.DataFrame(cost(32)).round(2).to_string())
