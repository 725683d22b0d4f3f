"""Whole tables and finding codes on seeded inputs, through the public API alone, against the copies in pinned/.

These catch a change of behaviour. Whether the values are right is for the other tests. After a change that is meant,
`python -m tests.test_pinned_tables` writes the copies anew.
"""

import gzip
import io
import json
import tempfile
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn

import nbpkg
from tests.model_check.precision.recorded_models import Skewed
from tests.planning.files import DATA, LLAMA_7B, LLAMA_70B, TINY, b200_script, llama

pytestmark = pytest.mark.slow

PINNED = Path(__file__).with_name("pinned")
# Wording is free to change. Times and rounding errors differ between machines.
TEXT = ["message", "reason", "warning", "dropped", "findings"]
MEASURED = ["time_ms", "error", "allowed", "ratio", "max_abs_err", "tensor", "deterministic"]
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "vocab_size": 64,
    "seq_length": 16,
}
SIZES = {
    "llama": SMALL,
    "qwen3-moe": {"num_hidden_layers": 1, "seq_length": 16},
    "gpt2": {"n_embd": 64, "n_layer": 1, "vocab_size": 64, "seq_length": 16},
}
BOTH = {"dtype": ["float32", "bfloat16"], "direction": ["forward", "backward"]}
EXPERTS = (
    "--num-layers 8 --num-experts 8 --moe-token-dispatcher-type alltoall --moe-grouped-gemm "
    "--use-distributed-optimizer"
)


def written(path, text):
    path.write_text(text)
    return path


class WrongSiLU(nn.Module):
    def __init__(self, forward, backward):
        super().__init__()
        self.factors = forward, backward

    def forward(self, x):
        return Skewed.apply(nn.functional.silu(x), *self.factors)


def example(name, fault=None):
    model, inputs = nbpkg.example(name, **SIZES[name])
    if fault:
        model.model.layers[1].mlp.act_fn = WrongSiLU(*fault)
    return model, inputs


def convolutional():
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(True),
        nn.MaxPool2d(2),
        nn.Dropout(),
        nn.Flatten(),
    ]
    return nn.Sequential(*layers, nn.Linear(200, 4)), torch.randn(4, 3, 12, 12)


def rms_norm_in_its_own_dtype(x, weight, eps):
    return x * torch.rsqrt(x.square().cumsum(-1)[..., -1:].mul(1.02) / x.shape[-1] + eps) * weight


def against_a_recording(folder, fault):
    nbpkg.record(*example("llama"), folder / "step.safetensors", dtype="bfloat16")
    return nbpkg.precision(*example("llama", fault), reference=folder / "step.safetensors")


def audit(_):
    model, _ = example("llama")
    return nbpkg.audit(model, nbpkg.create_optimizer(model, DATA / "finetune.yaml"))


plan, sweep = partial(nbpkg.plan, progress=False), partial(nbpkg.sweep, progress=False)
sweep_model = partial(nbpkg.sweep_model, progress=False)
RESULTS = {
    "plan_tiny": lambda _: plan(TINY),
    "plan_7b": lambda _: plan(LLAMA_7B),
    "plan_70b_config": lambda at: plan(
        written(at / "config.json", json.dumps(LLAMA_70B)), devices=64, global_batch=128
    ),
    "plan_experts": lambda at: plan(llama(at, EXPERTS, pp=2, ep=4, gbs=16)),
    "plan_b200": lambda at: plan(
        written(at / "run.sh", b200_script("llama3-70b", 12, 2, 2, 1, cp=2)), search=False
    ),
    "sweep_group_points": lambda _: sweep("group_points", grid={"C": [3, 32], **BOTH}),
    "sweep_attention": lambda _: sweep("attention", grid={"padding": ["left", "right"], **BOTH}),
    "sweep_cross_entropy": lambda _: sweep("cross_entropy", grid={"label_smoothing": [0.0, 0.1], **BOTH}),
    "sweep_scatter_max": lambda _: sweep("scatter_max", grid=BOTH),
    "sweep_wrong_rms_norm": lambda _: sweep(
        "rms_norm", implementation=rms_norm_in_its_own_dtype, grid={"hidden": [7, 1024], **BOTH}
    ),
    "sweep_model_llama": lambda _: sweep_model(*example("llama"), dtype="bfloat16"),
    "sweep_model_gpt2": lambda _: sweep_model(*example("gpt2")),
    "sweep_model_convolutional": lambda _: sweep_model(*convolutional(), autocast="bfloat16"),
    "sweep_model_custom_function": lambda _: sweep_model(*example("llama", (1.0, 1.1))),
    "precision_llama": lambda _: nbpkg.precision(*example("llama"), dtype="bfloat16"),
    "precision_experts": lambda _: nbpkg.precision(*example("qwen3-moe"), autocast="bfloat16"),
    "precision_convolutional": lambda _: nbpkg.precision(*convolutional()),
    "precision_wrong_backward": lambda _: nbpkg.precision(
        *example("llama", (1.0, 1.1)), reference=example("llama")[0]
    ),
    "recording_correct": partial(against_a_recording, fault=None),
    "recording_wrong_forward": partial(against_a_recording, fault=(1.2, 1.0)),
    "audit": audit,
}


def as_csv(result):
    """Returns the verdict's status and codes on one line, and then the table."""
    codes = sorted(each.code for each in result.verdict.findings)
    table = result.table.drop(columns=TEXT + MEASURED, errors="ignore")
    return f"# {result.verdict.status} {' '.join(codes)}\n{table.to_csv(index=False, float_format='%.9g')}"


@pytest.mark.parametrize("name", RESULTS)
def test_the_table_and_the_codes_are_as_pinned(name, tmp_path):
    found = as_csv(RESULTS[name](tmp_path))
    pinned = gzip.decompress((PINNED / f"{name}.csv.gz").read_bytes()).decode()
    assert found.splitlines()[0] == pinned.splitlines()[0]
    tables = [pd.read_csv(io.StringIO(text), skiprows=1) for text in (found, pinned)]
    pd.testing.assert_frame_equal(*tables, rtol=1e-7)


if __name__ == "__main__":
    for name, make in RESULTS.items():
        with tempfile.TemporaryDirectory() as folder:
            text = as_csv(make(Path(folder)))
        (PINNED / f"{name}.csv.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
