"""The NPU's end of test_recordings.py, as a program. It compares with the CPU's recording, and makes its own."""

import sys

import tests.ascend.simulator  # noqa: F401
from nbpkg.cli import main

if __name__ == "__main__":
    folder = sys.argv[1]
    for name in ("correct", "wrong_forward", "wrong_backward"):
        model = [f"tests.model_check.precision.recorded_models:{name}", "--device", "npu"]
        assert main(["record", *model, "-o", f"{folder}/{name}.safetensors"]) == 0
        for mode, flags in [("plain", []), ("cast", ["--dtype", "bf16"]), ("mixed", ["--autocast", "bf16"])]:
            files = ["--reference", f"{folder}/cpu.safetensors", "-o", f"{folder}/{name}-{mode}.json"]
            if name != "wrong_forward" or mode == "plain":  # that fault is smaller than bfloat16's rounding
                assert main(["precision", *model, *files, *flags]) == (0 if name == "correct" else 1)
