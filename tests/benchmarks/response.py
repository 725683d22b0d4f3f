"""How long a user waits: for a start, and for an explorer of a sweep of 10,000 rows."""

import itertools
import subprocess
import sys

import pandas as pd

import nbpkg
from tests.benchmarks.peers import race
from tests.kernels.suspects import BROKEN


def main():
    starts = {
        "python": ["-c", ""],
        "import nbpkg": ["-c", "import nbpkg"],
        "nbpkg --help": ["-m", "nbpkg", "--help"],
    }
    calls = {
        name: lambda words=words: subprocess.run([sys.executable, *words], capture_output=True)
        for name, words in starts.items()
    }
    sweep = nbpkg.sweep(
        "group_points", implementation=BROKEN["stops at 1024 channels"], device="cpu", progress=False
    )
    sweep._tables["table"] = pd.concat([sweep.table] * 17, ignore_index=True).head(10_000)
    explorer, axes = sweep.explore(), itertools.cycle(["N", "C"])
    calls["a control, on 10,000 rows"] = lambda: setattr(explorer.controls["x"], "value", next(axes))
    for name, seconds in race(calls).items():
        print(f"{name}: {seconds * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
