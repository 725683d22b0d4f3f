"""How much host memory does `precision` take beyond the model, at 1 and at 10 times the depth?"""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pandas as pd
import torch

import nbpkg
from nbpkg.model_check.precision import check

MIB = 2**20


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure(model, inputs):
    """Returns the growth of the process's peak resident memory during a check, and what it recorded."""
    nbpkg.precision(torch.nn.Linear(64, 64), torch.randn(4, 64))  # loads what torch imports late
    recordings = []

    def record(*args, real=check.record_step):
        recordings.append(args[1])
        return real(*args)

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = resident("VmRSS"), time.perf_counter()
    with mock.patch.object(check, "record_step", record):
        assert nbpkg.precision(model, inputs, device="cpu").ok
    peak, parameters = resident("VmHWM") - before, list(model.parameters())
    recorded = sum({id(value): value.nbytes for value in recordings[0].values.values()}.values())
    return {
        "weights MiB": sum(each.nbytes for each in parameters) / MIB,
        "peak MiB": peak / MIB,
        "recorded MiB": recorded / MIB,
        "rest MiB": (peak - recorded) / MIB,
        "bytes/parameter": peak / sum(each.numel() for each in parameters),
        "seconds": time.perf_counter() - start,
    }


def llama(layers, tokens):
    sizes = {"hidden_size": 1024, "intermediate_size": 2752, "num_attention_heads": 8}
    return nbpkg.example("llama", num_hidden_layers=layers, micro_batch=1, seq_length=tokens, **sizes)


def linear(layers, tokens):
    stack = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(layers)))
    return stack, torch.randn(tokens, 512)


def in_a_new_process(builder, layers, tokens):
    """Has glibc return large blocks at once, so that the peak is what was really held."""
    command = [sys.executable, "-m", "tests.benchmarks.precision", builder, str(layers), str(tokens)]
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


if __name__ == "__main__" and sys.argv[1:]:
    build = {"llama": llama, "linear": linear}[sys.argv[1]]
    print(json.dumps(measure(*build(*map(int, sys.argv[2:])))))
elif __name__ == "__main__":
    rows = {
        f"depth {layers}, {tokens} tokens": in_a_new_process("llama", layers, tokens)
        for tokens in (16, 128)
        for layers in (1, 10)
    }
    print(pd.DataFrame(rows).T.round(1).to_string())
