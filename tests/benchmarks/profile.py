"""Do the blocks' times add up to the step, and is its peak memory the allocator's?"""

import pandas as pd

import nbpkg
from nbpkg.extraction.step import default_loss
from tests.benchmarks.peers import allocator_peak

MODELS = {
    "Megatron GPT": lambda: nbpkg.example("megatron-gpt"),
    "Megatron GPT, 4 × 256": lambda: nbpkg.example("megatron-gpt", micro_batch=4, seq_length=256),
    "Megatron MoE": lambda: nbpkg.example("megatron-gpt", num_moe_experts=4, add_bias_linear=False),
}


def row(model, inputs):
    result = nbpkg.profile(model, inputs, device="cpu", repeats=15, progress=False)
    totals = result.totals.iloc[0]
    peak = allocator_peak(model, lambda: default_loss(model(**inputs)).backward())
    return {
        "step ms": totals.step_ms,
        "blocks/step": totals.explained,
        "peak/allocator": totals.peak_bytes / peak,
        "params/model": result.table.params.sum() / sum(each.numel() for each in model.parameters()),
    }


if __name__ == "__main__":
    print(pd.DataFrame({name: row(*build()) for name, build in MODELS.items()}).T.round(3).to_string())
