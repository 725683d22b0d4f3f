"""How much host memory does `precision` take beyond the model, at 2 layers and at 20?"""

import json
import re
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pandas as pd
import torch

import nbpkg
from nbpkg.model_check.precision import needs

MIB = 2**20


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure(model, inputs):
    """Returns the growth of the process's peak resident memory during a check, and what the check estimated."""
    nbpkg.precision(torch.nn.Linear(64, 64), torch.randn(4, 64))  # loads what torch imports late
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = resident("VmRSS"), time.perf_counter()
    with mock.patch.object(needs, "_announce") as announce:
        assert nbpkg.precision(model, inputs, device="cpu").ok
    return {
        "weights MiB": sum(each.nbytes for each in model.parameters()) / MIB,
        "peak MiB": (resident("VmHWM") - before) / MIB,
        "seconds": time.perf_counter() - start,
        "estimate": announce.call_args.args[1] if announce.called else None,
    }


def llama(layers, tokens):
    sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_attention_heads": 8}
    return nbpkg.example("llama", num_hidden_layers=layers, micro_batch=1, seq_length=tokens, **sizes)


def linear(layers, tokens):
    stack = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(layers)))
    return stack, torch.randn(tokens, 512)


def in_a_new_process(builder, layers, tokens):
    command = [sys.executable, "-m", "tests.benchmarks.precision", builder, str(layers), str(tokens)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


if __name__ == "__main__" and sys.argv[1:]:
    build = {"llama": llama, "linear": linear}[sys.argv[1]]
    print(json.dumps(measure(*build(*map(int, sys.argv[2:])))))
elif __name__ == "__main__":
    rows = {
        f"depth {layers}, {tokens} tokens": in_a_new_process("llama", layers, tokens)
        for tokens in (512,)
        for layers in (2, 20)
    }
    print(pd.DataFrame(rows).T.round(1).to_string())
